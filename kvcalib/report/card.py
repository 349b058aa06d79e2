"""The section that an output's model card gains. It holds no path, and no calibration text."""

import re
from collections.abc import Iterable, Iterator

from kvcalib.results import Result
from kvcalib.version import __version__

from . import verdict, wording
from .wording import figure


def card_section(result: Result, how: str, commands: Iterable[str]) -> str:
    """`how` completes "They were ...". `commands` serve the checkpoint, as MODEL."""
    name, scope = wording.format_name(next(iter(result.engines.values()))), verdict.scope(result)
    lines = [
        f"## {name} KV cache",
        "",
        f"This checkpoint has scales for an {name} KV cache. They were {how}, by kvcalib "
        f"{__version__}. `kvcalib.json` has the details.",
        "",
        "| | |",
        "|---|---|",
        f"| Verdict | {verdict.word(result)}{f' ({scope})' if scope else ''} |",
        *(f"| {label} | {plain(text)} |" for label, text in _facts(result, name)),
        "",
        f"`MODEL` stands for this checkpoint. {verdict.launch_label(result)}:",
        "",
        *(f"    {command}" for command in commands),
    ]
    return "\n".join(lines)


def plain(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", wording.printable(text))


def _facts(result: Result, cache: str) -> Iterator[wording.Fact]:
    if (quality := result.quality) and result.subject:
        ends = f" ({wording.interval(quality.kl_interval)})" if quality.kl_interval else ""
        truth = "the source model" if result.subject.reference else "a 16-bit cache"
        yield "KL", f"{figure(quality.kl)} nats a token{ends}, from {truth}"
        yield "Perplexity", ", ".join(wording.perplexities(quality, cache)) or "not measured"
        yield "Text", result.subject.data or wording.text_tested(quality)
    yield "Capacity", wording.capacity(result.capacity)
    yield from verdict.coverage(result)
    if result.subject:
        yield "Checked", result.subject.date
