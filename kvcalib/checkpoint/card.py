"""kvcalib's section of a model card. The rest is its author's, and is kept byte for byte."""

import re

_START, _END = b"<!-- kvcalib: start -->", b"<!-- kvcalib: end -->"
# From the last start before an end, so that a stray marker takes none of the author's text.
_SECTION = re.compile(rb"(?:\r?\n){0,2}%b(?:(?!%b).)*?%b(?:\r?\n)?" % (_START, _START, _END), re.S)


def without_section(card: bytes) -> bytes:
    return _SECTION.sub(b"", card)


def with_section(card: bytes, section: str) -> bytes:
    """At the end, or where the old one stood."""
    old = _SECTION.search(card)
    before, after = (card[: old.start()], card[old.end() :]) if old else (card, b"")
    own = b"\n".join([_START, section.encode(errors="replace"), _END, b""])
    return before + b"\n\n" * bool(before) + own + without_section(after)
