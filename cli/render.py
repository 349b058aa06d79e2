"""What a person at a terminal is shown of a result."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from kvcalib.findings import Finding, FindingGroup, group_findings, layer_faults, spans
from kvcalib.prediction import Prediction
from kvcalib.report import choice, tables, verdict, wording
from kvcalib.report.tables import Table
from kvcalib.report.wording import Fact, figure, printable
from kvcalib.results import Quality, Result, ServerGap

from .layout import Block, Line, facts, fits, grid, write

_SEVERITY_STYLES = {"info": "cyan", "warning": "yellow", "error": "red"}
_VERDICT_STYLES = {"PASSED": "green", "UNCONFIRMED": "yellow", "FAILED": "red"}
# So that the verdict and its causes share a screen.
_MOST_ROWS = 6
_MOST_FINDINGS_OF_A_CODE = 3
_THE_REST = "--report and --json give all."


def render(result: Result) -> None:
    write(_blocks(result), sys.stdout)


def render_failure(finding: Finding) -> None:
    write([[_finding(FindingGroup(finding)), *_fix(finding.fix)]], sys.stderr)


def _blocks(result: Result) -> Iterator[Block]:
    if result.subject:
        yield facts(verdict.subject_facts(result.subject))
    yield from _candidates(result) if result.candidates else _launches(result)
    if result.tasks:
        from kvcalib.report.tasks import task_table  # which imports matplotlib

        yield grid(task_table(result.tasks))
    if result.plan:
        yield facts(tables.plan_facts(result.plan))
    if result.server:
        yield _server(result.server)
    yield list(_findings(result))
    yield _verdict(result)


def _candidates(result: Result) -> Iterator[Block]:
    candidates = result.candidates or ()
    yield grid(choice.candidate_table(candidates))
    yield facts(choice.notes(result))
    served = (each for each in candidates if each.serve_command)
    yield [line for each in served for line in _commands(each.name, [str(each.serve_command)])]


def _launches(result: Result) -> Iterator[Block]:
    for name, prediction in result.engines.items():
        quality = result.qualities.get(name)
        yield [_heading(prediction), *facts([("Capacity", wording.capacity(prediction.capacity))])]
        if prediction.layers:
            yield from _layers(prediction, quality, result.findings)
        if quality:
            yield from _parts(quality)
            yield facts(_quality_facts(prediction, quality))
    if seen := result.observation:
        yield facts(wording.observed(seen, result.quality))
        yield grid(tables.position_table(seen))
        if seen.bad_kinds:
            yield grid(tables.kind_table(seen))


def _heading(prediction: Prediction) -> Line:
    outcome = f"{wording.cache(prediction)} on {prediction.backend}"
    title = f"{prediction.engine} {prediction.version}"
    return Line(title, text=f": {outcome if prediction.loads else 'does not load'}")


def _layers(
    prediction: Prediction, quality: Quality | None, findings: Sequence[Finding]
) -> list[Block]:
    """One table, or the scales above the errors where one would be too wide."""
    scales = tables.scale_table(prediction)
    parts = [scales, tables.error_table(quality)] if quality else [scales]
    if prediction.kv_cache_dtype.scales_itself and not (parts := parts[1:]):
        return []
    whole = reduce(Table.beside, parts)
    note = []
    if len(_merged(whole).rows) > _MOST_ROWS:
        shown = sorted(_by_interest(prediction, quality, findings)[:_MOST_ROWS])
        whole, *parts = (replace(t, rows=[t.rows[i] for i in shown]) for t in (whole, *parts))
        which = "The worst" if quality else "These are"
        note = [Line(f"{which} {len(shown)} of {len(scales.rows)} layers; {_THE_REST}", "dim")]
    *above, last = (grid(_merged(t)) for t in ([whole] if fits(grid(_merged(whole))) else parts))
    return [*above, last + note]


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
        yield grid(replace(heads, rows=heads.rows[:1]))
    yield grid(tables.position_table(quality))
    kinds = tables.kind_table(quality)
    if len(kinds.rows) > 1 or kinds.failed:
        yield grid(kinds)


def _quality_facts(prediction: Prediction, quality: Quality) -> Iterator[Fact]:
    interval = f" ({wording.interval(quality.kl_interval)})" if quality.kl_interval else ""
    limit = f"limit {quality.max_kl:g}"
    yield "KL", f"{figure(quality.kl)}{interval}; {limit}"
    perplexities = wording.perplexities(quality, wording.format_name(prediction))
    yield "Perplexity", ", ".join(perplexities) or "not measured"
    if costs := wording.costs(quality):
        yield "KL by part", ", ".join(costs)
    yield "Decode KL", f"{figure(quality.kl_decode)}, on the {quality.kernel} kernel; {limit}"
    yield "Top-1", f"{wording.percent(quality.top1_agreement)} agreement"
    unscaled = f"KL {figure(quality.kl_unscaled)}. " if prediction.has_scales else ""
    yield "Scale 1.0", unscaled + wording.gain(quality, prediction)
    yield "Text", wording.text_tested(quality)


def _server(gaps: Sequence[ServerGap]) -> Block:
    """Of many gaps: those that fail, and for each measure the one nearest to its limit."""
    if len(gaps) <= _MOST_ROWS:
        return grid(tables.server_table(gaps))
    nearest = {gap.measure: gap for gap in sorted(gaps, key=lambda gap: gap.gap - gap.limit)}
    shown = [gap for gap in gaps if not gap.gap <= gap.limit or gap in nearest.values()]
    note = Line(f"The worst {len(shown)} of {len(gaps)} gaps; {_THE_REST}", "dim")
    return [*grid(tables.server_table(shown)), note]


def _findings(result: Result) -> Iterator[Line]:
    """The gravest come last, beside the verdict."""
    alike: dict[tuple[str, str, str | None], list[FindingGroup]] = defaultdict(list)
    for entry in group_findings(result.findings):
        alike[entry.finding.severity, entry.finding.code, entry.finding.engine].append(entry)
    for key in sorted(alike, key=lambda key: list(_SEVERITY_STYLES).index(key[0])):
        for fix, run in groupby(_shortened(alike[key]), lambda entry: entry.finding.fix):
            yield from (_finding(entry, verdict.is_allowed(entry.finding, result)) for entry in run)
            yield from _fix(fix)


def _shortened(entries: list[FindingGroup]) -> list[FindingGroup]:
    """Only findings about layers run into the hundreds, as when each names a head."""
    rest = [entry for entry in entries if entry.layers][_MOST_FINDINGS_OF_A_CODE:]
    if len(rest) < 2:
        return entries
    summary = replace(rest[0].finding, message=f"{len(rest)} more; {_THE_REST}")
    layers = tuple(sorted({layer for entry in rest for layer in entry.layers}))
    return [*(entry for entry in entries if entry not in rest), FindingGroup(summary, layers)]


def _finding(entry: FindingGroup, allowed: bool = False) -> Line:
    finding = entry.finding
    notes = "; ".join(filter(None, [entry.place, "allowed" if allowed else ""]))
    text = f"{f' ({notes})' if notes else ''}: {finding.message}"
    return Line(f"{finding.severity} {finding.code}", _SEVERITY_STYLES[finding.severity], text)


def _fix(fix: str) -> list[Line]:
    return [Line(f"  {fix}", "dim")] if fix else []


def _verdict(result: Result) -> Block:
    word, scope = verdict.word(result), verdict.scope(result)
    style = "bold" if scope and word == "PASSED" else _VERDICT_STYLES[word]
    rest = f" ({scope})." if scope else "."
    rest += f" Written to {result.output}." if result.output else ""
    lines = [Line(word, style, rest), *facts(verdict.coverage(result))]
    commands = [prediction.serve_command for prediction in result.engines.values()]
    lines += _commands(verdict.launch_label(result), commands)
    if advice := result.advice:
        skipped = f"With {len(advice.skip_layers)} of the layers in 16 bits"
        lines += _commands(f"{skipped}, at KL {figure(advice.kl)}", [advice.serve_command])
    return lines


def _commands(label: str, commands: list[str]) -> list[Line]:
    """A command is never wrapped: it is there to be copied."""
    encoding = sys.stdout.encoding or "utf-8"
    if any(printable(c).encode(encoding, "replace").decode(encoding) != c for c in commands):
        label += " (some characters are escaped here; --json has the exact command)"
    lines = [Line(f"  {command}", hang=None) for command in commands]
    return [Line(text=f"{label}:"), *lines] if lines else []
