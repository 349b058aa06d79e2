"""The section that an output's model card gains. It holds no path, and no calibration text."""

import re
from collections.abc import Collection, Iterator

from kvcalib.prediction import Prediction
from kvcalib.results import Result
from kvcalib.version import __version__

from . import sections, wording


def card_section(result: Result, how: str, launches: Collection[Prediction]) -> str:
    """`how` completes "They were ...". `launches` serve the checkpoint, as MODEL."""
    first, scope = next(iter(result.engines.values())), sections.scope(result)
    name = wording.format_name(first)
    has = "Q and K weights" if first.kv_cache_dtype.scales_itself else "scales"
    lines = [
        f"## {name} KV cache",
        "",
        f"This checkpoint has {has} for an {name} KV cache. They were {how}, by kvcalib "
        f"{__version__}. `kvcalib.json` has the details.",
        "",
        "| | |",
        "|---|---|",
        f"| Verdict | {result.verdict}{f' ({scope})' if scope else ''} |",
        *(f"| {label} | {plain(text)} |" for label, text in _facts(result)),
        "",
        f"`MODEL` stands for this checkpoint. {sections.launch_label(result)}:",
        "",
        *(f"    {launch.serve_command}" for launch in launches),
    ]
    if rollbacks := sections.rollbacks(launches):
        lines += ["", f"{sections.ROLL_BACK}:", "", *(f"    {command}" for command in rollbacks)]
    return "\n".join(lines)


def plain(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", wording.printable(text))


def _facts(result: Result) -> Iterator[wording.Fact]:
    for name, quality in result.qualities.items():
        yield from wording.simulated(quality, result.engines[name])
    if result.subject and result.subject.data:
        yield "Data", result.subject.data
        yield "Reference", "the source model" if result.subject.reference else "a 16-bit cache"
    yield "Capacity", wording.capacity(result.capacity)
    yield from sections.coverage(result)
    if result.subject:
        yield "Checked", result.subject.date
