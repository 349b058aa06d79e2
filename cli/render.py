"""What a person at a terminal is shown of a result."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from kvcalib.findings import Code, Finding, FindingGroup, group_findings, layer_faults, spans
from kvcalib.prediction import Prediction
from kvcalib.report import sections, tables, wording
from kvcalib.report.tables import Table
from kvcalib.report.wording import figure, printable
from kvcalib.results import Quality, Result, ServerGap

from .layout import Block, command, facts, grid, line, write

_SEVERITY_STYLES = {
    "info": "cyan",
    "warning": "bold yellow",
    "doubt": "bold yellow",
    "error": "bold red",
}
_VERDICT_STYLES = {
    "PASSED": "bold green",
    "NOT MEASURED": "bold",
    "UNCONFIRMED": "bold yellow",
    "FAILED": "bold red",
}
# So that the verdict and its causes share a screen.
_MOST_ROWS = 6
_MOST_FINDINGS_OF_A_CODE = 3
_NOTES_SHOWN = {Code.WEIGHT_FILES, Code.FITTED, Code.ALIGNED, Code.NO_GAIN, Code.FP8_FAILS}
_THE_REST = "--report and --json give all."


def render(result: Result, verbose: bool = False) -> None:
    """A failure comes with the tables that explain it. Otherwise they wait for --verbose."""
    write(_blocks(result, verbose or result.verdict == "FAILED"), sys.stdout)


def render_failure(finding: Finding) -> None:
    write([[_finding(FindingGroup(finding)), *_fix(finding.fix)]], sys.stderr)


def _blocks(result: Result, in_detail: bool) -> Iterator[Block]:
    if result.candidates:
        yield from _candidates(result, in_detail)
    if in_detail:
        yield from _details(result)
    if result.plan:
        yield [facts(tables.plan_facts(result.plan))]
    yield list(_findings(result, in_detail))
    yield _verdict(result)


def _details(result: Result) -> Iterator[Block]:
    if result.subject:
        yield [facts(sections.subject_facts(result.subject))]
    if not result.candidates:
        yield from _launches(result)
    if result.tasks:
        from kvcalib.report.tasks import task_table  # which imports matplotlib

        yield [grid(task_table(result.tasks))]
    if result.server:
        yield _server(result.server)


def _candidates(result: Result, in_detail: bool) -> Iterator[Block]:
    candidates = result.candidates or ()
    yield [grid(sections.candidate_table(candidates))]
    yield [facts(sections.notes(result))]
    served = (each for each in candidates if each.serve_command and in_detail)
    yield [part for each in served for part in _commands(each.name, [str(each.serve_command)])]


def _launches(result: Result) -> Iterator[Block]:
    for name, prediction in result.engines.items():
        quality = result.qualities.get(name)
        yield [_heading(prediction), facts([("Capacity", wording.capacity(prediction.capacity))])]
        if prediction.layers:
            yield from _layers(prediction, quality, result.findings)
        if quality:
            yield from _parts(quality)
            yield [facts(wording.simulated(quality, prediction))]
    if seen := result.observation:
        yield [facts(wording.observed(seen, result.quality))]
        yield [grid(tables.position_table(seen))]
        if seen.bad_kinds:
            yield [grid(tables.kind_table(seen))]


def _heading(prediction: Prediction) -> Text:
    outcome = f"{wording.cache(prediction)} on {prediction.backend}"
    title = f"{prediction.engine} {prediction.version}"
    return line(title, rest=f": {outcome if prediction.loads else 'does not load'}")


def _layers(
    prediction: Prediction, quality: Quality | None, findings: Sequence[Finding]
) -> Iterator[Block]:
    """The scales and then the errors, of the layers that matter most."""
    parts = [] if prediction.kv_cache_dtype.scales_itself else [tables.scale_table(prediction)]
    parts += [tables.error_table(quality)] if quality else []
    note: list[RenderableType] = []
    if any(len(_merged(part).rows) > _MOST_ROWS for part in parts):
        shown = sorted(_by_interest(prediction, quality, findings)[:_MOST_ROWS])
        parts = [replace(part, rows=[part.rows[row] for row in shown]) for part in parts]
        which = "The worst" if quality else "These are"
        note = [
            line(f"{which} {len(shown)} of {len(prediction.layers)} layers; {_THE_REST}", "dim")
        ]
    for part in parts:
        yield [grid(_merged(part)), *note * (part is parts[-1])]


def _by_interest(
    prediction: Prediction, quality: Quality | None, findings: Sequence[Finding]
) -> list[int]:
    """Row numbers: first the layers that a finding faults, then by attention error."""
    faults = layer_faults(findings, prediction.engine)

    def interest(row: int) -> tuple[bool, bool, float]:
        fault = faults.get(prediction.layers[row].layer)
        error = quality.layers[row].attention_error if quality else 0.0
        return fault == "error", fault == "warning", math.inf if math.isnan(error) else error

    return sorted(range(len(prediction.layers)), key=interest, reverse=True)


def _merged(layers: Table) -> Table:
    """Consecutive layers with the same figures share a row."""
    runs = groupby(enumerate(layers.rows), lambda pair: (int(pair[1][0]) - pair[0], pair[1][1:]))
    rows = [[spans(int(row[0]) for _, row in run), *cells] for (_, cells), run in runs]
    return replace(layers, rows=rows)


def _parts(quality: Quality) -> Iterator[Block]:
    """The worst head, and the KL by position and by kind of text."""
    heads = tables.head_table(quality)
    if heads.rows:
        yield [grid(replace(heads, rows=heads.rows[:1]))]
    yield [grid(tables.position_table(quality))]
    kinds = tables.kind_table(quality)
    if len(kinds.rows) > 1 or kinds.failed:
        yield [grid(kinds)]


def _server(gaps: Sequence[ServerGap]) -> Block:
    """Of many gaps: those that fail, and for each measure the one nearest to its limit."""
    if len(gaps) <= _MOST_ROWS:
        return [grid(tables.server_table(gaps))]
    nearest = {gap.measure: gap for gap in sorted(gaps, key=lambda gap: gap.gap - gap.limit)}
    shown = [gap for gap in gaps if not gap.gap <= gap.limit or gap in nearest.values()]
    note = line(f"The worst {len(shown)} of {len(gaps)} gaps; {_THE_REST}", "dim")
    return [grid(tables.server_table(shown)), note]


def _findings(result: Result, in_detail: bool) -> Iterator[Text]:
    """The gravest come last, beside the verdict."""
    alike: dict[tuple[str, str, str | None], list[FindingGroup]] = defaultdict(list)
    for entry in group_findings(f for f in result.findings if in_detail or _is_news(f, result)):
        alike[entry.finding.severity, entry.finding.code, entry.finding.engine].append(entry)
    for key in sorted(alike, key=lambda key: list(_SEVERITY_STYLES).index(key[0])):
        for fix, run in groupby(_shortened(alike[key]), lambda entry: entry.finding.fix):
            yield from (
                _finding(entry, sections.is_allowed(entry.finding, result)) for entry in run
            )
            yield from _fix(fix)


def _is_news(finding: Finding, result: Result) -> bool:
    """The last lines name what was allowed. Of the notes, a few change what the user does next."""
    if finding.severity == "info":
        return finding.code in _NOTES_SHOWN
    return not sections.is_allowed(finding, result)


def _shortened(entries: list[FindingGroup]) -> list[FindingGroup]:
    """Only findings about layers run into the hundreds, as when each names a head."""
    rest = [entry for entry in entries if entry.layers][_MOST_FINDINGS_OF_A_CODE:]
    if len(rest) < 2:
        return entries
    summary = replace(rest[0].finding, message=f"{len(rest)} more; {_THE_REST}")
    layers = tuple(sorted({layer for entry in rest for layer in entry.layers}))
    return [*(entry for entry in entries if entry not in rest), FindingGroup(summary, layers)]


def _finding(entry: FindingGroup, allowed: bool = False) -> Text:
    finding = entry.finding
    notes = "; ".join(filter(None, [entry.place, "allowed" if allowed else ""]))
    text = f"{f' ({notes})' if notes else ''}: {finding.message}"
    return line(f"{finding.severity} {finding.code}", _SEVERITY_STYLES[finding.severity], text)


def _fix(fix: str) -> list[Text]:
    return [line(f"  {fix}", "dim")] if fix else []


def _verdict(result: Result) -> Block:
    word, scope = result.verdict, sections.scope(result)
    rest = f" ({scope})." if scope else "."
    rest += f" Written to {result.output}." if result.output else ""
    lines: list[RenderableType] = [
        line(word, _VERDICT_STYLES[word], rest),
        facts([*sections.summary(result), *sections.coverage(result)]),
    ]
    commands = [prediction.serve_command for prediction in result.engines.values()]
    lines += _commands(sections.launch_label(result), commands)
    lines += _commands(sections.ROLL_BACK, sections.rollbacks(result.engines.values()))
    if advice := result.advice:
        skipped = f"With {len(advice.skip_layers)} of the layers in 16 bits"
        lines += _commands(f"{skipped}, at KL {figure(advice.kl)}", [advice.serve_command])
    return lines


def _commands(label: str, commands: list[str]) -> list[Text]:
    """A command is never wrapped: it is there to be copied."""
    encoding = sys.stdout.encoding or "utf-8"
    if any(printable(c).encode(encoding, "replace").decode(encoding) != c for c in commands):
        label += " (some characters are escaped here; --json has the exact command)"
    return [line(f"{label}:", ""), *map(command, commands)] if commands else []
