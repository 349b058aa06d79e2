"""kvcalib's section of a model card. The rest is its author's, and is kept byte for byte."""

import re

_START, _END = b"<!-- kvcalib: start -->", b"<!-- kvcalib: end -->"
_FENCED = rb"^ {0,3}(?P<fence>`{3,}(?=[^`\n]*\n)|~{3,}).*?^ {0,3}(?P=fence)[`~]*[ \t\r]*$"
# From the last start before an end, so that a stray marker takes none of the author's text.
_SECTION = rb"^%b[ \t\r]*\n(?:(?!^%b).)*?^%b[ \t\r]*(?:\n|\Z)" % (_START, _START, _END)
# A marker counts on a line of its own, and outside a block of code.
_BLOCKS = re.compile(rb"%b|(?P<section>%b)" % (_FENCED, _SECTION), re.DOTALL | re.MULTILINE)


def without_section(card: bytes) -> bytes:
    parts = _around_sections(card)
    if len(parts) > 1 and not parts[-1]:  # the blank line before a section at the end is ours
        return re.sub(rb"(\r?\n){2}\Z", b"", b"".join(parts))
    return b"".join(parts)


def with_section(card: bytes, section: str) -> bytes:
    """At the end, or where the old one stood."""
    line_end = b"\r\n" if card.partition(b"\n")[0].endswith(b"\r") else b"\n"
    own = line_end.join([_START, *section.encode(errors="replace").split(b"\n"), _END, b""])
    before, *after = _around_sections(card)
    gap = line_end * 2 if before and not after else b""
    return b"".join([before, gap, own, *after])


def _around_sections(card: bytes) -> list[bytes]:
    spans = (block.span() for block in _BLOCKS.finditer(card) if block["section"])
    cuts = [0, *(cut for span in spans for cut in span), len(card)]
    return [card[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
