"""Results for a person at a terminal. Text from checkpoints and servers is never read as markup."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from kvcalib.findings import Finding, FindingGroup, group_findings, layer_faults, spans
from kvcalib.prediction import Prediction
from kvcalib.report import tables, verdict, wording
from kvcalib.report.tables import Table
from kvcalib.report.wording import Fact, figure, printable
from kvcalib.results import Quality, Result

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}
_VERDICT_STYLES = {"PASSED": "bold green", "UNCONFIRMED": "bold yellow", "FAILED": "bold red"}
# So that the verdict and its causes share a screen. --report and --json hold the rest.
_MOST_ROWS = 6
_MOST_FINDINGS_OF_A_CODE = 3
_LABEL_WIDTH = 11

# What is printed together, between blank lines.
Block = Sequence[Text | rich.table.Table]


def render(result: Result) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for index, block in enumerate(filter(None, _blocks(console, result))):
        if index:
            console.print()
        _print(console, block)


def render_failure(finding: Finding) -> None:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    _print(console, [_finding(console, FindingGroup(finding)), *_fix(console, finding.fix)])


def _print(console: Console, block: Block) -> None:
    for part in block:
        console.print(part, soft_wrap=isinstance(part, Text))


def _blocks(console: Console, result: Result) -> Iterator[Block]:
    for name, prediction in result.engines.items():
        quality = result.qualities.get(name)
        yield [_heading(console, prediction)]
        if prediction.layers:
            yield from _layers(console, prediction, quality, result.findings)
        if quality:
            yield from _parts(quality)
            yield _facts(console, _quality_facts(prediction, quality))
    if result.plan:
        yield _facts(console, tables.plan_facts(result.plan))
    if result.server:
        yield [_grid(tables.server_table(result.server))]
    if result.subject:
        yield _facts(console, verdict.subject_facts(result.subject))
    yield list(_findings(console, result))
    yield _verdict(console, result)


def _heading(console: Console, prediction: Prediction) -> Text:
    title = f"{prediction.engine} {prediction.version}"
    outcome = f"{prediction.kv_cache_dtype} cache on {prediction.backend}"
    return _line(console, f": {outcome if prediction.loads else 'does not load'}", (title, "bold"))


def _layers(
    console: Console, prediction: Prediction, quality: Quality | None, findings: Sequence[Finding]
) -> Iterator[Block]:
    """One table, or the scales above the errors where one would be too wide."""
    scales = tables.scale_table(prediction)
    parts = [scales, tables.error_table(quality)] if quality else [scales]
    whole = scales.beside(parts[1]) if quality else scales
    note = ""
    if len(_merged(whole).rows) > _MOST_ROWS:
        shown = sorted(_by_interest(prediction, quality, findings)[:_MOST_ROWS])
        whole, *parts = (replace(t, rows=[t.rows[i] for i in shown]) for t in (whole, *parts))
        which = "The worst" if quality else "These are"
        note = f"{which} {len(shown)} of {len(scales.rows)} layers; --report and --json give all."
    unlimited = console.options.update_width(10_000)
    fits = console.measure(_grid(_merged(whole)), options=unlimited).maximum <= console.width
    *above, last = (_grid(_merged(table)) for table in ([whole] if fits else parts))
    yield from ([grid] for grid in above)
    yield [last, _line(console, note, style="dim")] if note else [last]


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
        yield [_grid(replace(heads, rows=heads.rows[:1]))]
    yield [_grid(tables.position_table(quality))]
    kinds = tables.kind_table(quality)
    if len(kinds.rows) > 1 or kinds.failed:
        yield [_grid(kinds)]


def _quality_facts(prediction: Prediction, quality: Quality) -> Iterator[Fact]:
    interval = f" ({wording.interval(quality.kl_interval)})" if quality.kl_interval else ""
    limit = f"limit {quality.max_kl:g}"
    yield "KL", f"{figure(quality.kl)}{interval}; {limit}"
    yield "In decode", f"{figure(quality.kl_decode)}, on the {quality.kernel} kernel; {limit}"
    if costs := wording.costs(quality):
        yield "KL by part", ", ".join(costs)
    if perplexities := wording.perplexities(quality):
        yield "Perplexity", ", ".join(perplexities)
    yield "Top-1", f"{wording.percent(quality.top1_agreement)} agreement"
    unscaled = f"KL {figure(quality.kl_unscaled)}. " if wording.has_scales(prediction) else ""
    yield "Scale 1.0", unscaled + wording.gain(quality, prediction)
    yield "Text", wording.text_tested(quality)


def _findings(console: Console, result: Result) -> Iterator[Text]:
    """The gravest come last, beside the verdict."""
    alike: dict[tuple[str, str, str | None], list[FindingGroup]] = defaultdict(list)
    for entry in group_findings(result.findings):
        alike[entry.finding.severity, entry.finding.code, entry.finding.engine].append(entry)
    for key in sorted(alike, key=lambda key: -list(_STYLES).index(key[0])):
        entries = alike[key]
        # Only findings about layers run into the hundreds, as when each names a head.
        rest = [entry for entry in entries if entry.layers][_MOST_FINDINGS_OF_A_CODE:]
        shown = [entry for entry in entries if entry not in rest]
        if rest:
            message = f"{len(rest)} more; --report and --json give all."
            layers = tuple(sorted({layer for entry in rest for layer in entry.layers}))
            shown.append(FindingGroup(replace(rest[0].finding, message=message), layers))
        for fix, run in groupby(shown, lambda entry: entry.finding.fix):
            for entry in run:
                yield _finding(console, entry, verdict.is_allowed(entry.finding, result))
            yield from _fix(console, fix)


def _finding(console: Console, entry: FindingGroup, allowed: bool = False) -> Text:
    finding = entry.finding
    notes = "; ".join(filter(None, [entry.place, "allowed" if allowed else ""]))
    label = (f"{finding.severity} {finding.code}", _STYLES[finding.severity])
    return _line(console, f"{f' ({notes})' if notes else ''}: {finding.message}", label)


def _fix(console: Console, fix: str) -> list[Text]:
    return [_line(console, f"  {fix}", style="dim")] if fix else []


def _verdict(console: Console, result: Result) -> Block:
    word, scope = verdict.word(result), verdict.scope(result)
    style = "bold" if scope and word == "PASSED" else _VERDICT_STYLES[word]
    rest = f" ({scope})." if scope else "."
    rest += f" Written to {result.output}." if result.output else ""
    lines = [_line(console, rest, (word, style)), *_facts(console, verdict.coverage(result))]
    commands = [prediction.serve_command for prediction in result.engines.values()]
    lines += _commands(console, verdict.launch_label(result), commands)
    if advice := result.advice:
        label = (
            f"With {len(advice.skip_layers)} of the layers in 16 bits, at KL {figure(advice.kl)}"
        )
        lines += _commands(console, label, [advice.serve_command])
    return lines


def _commands(console: Console, label: str, commands: list[str]) -> list[Text]:
    """A command is never wrapped: it is there to be copied."""
    encoding = console.encoding
    if any(printable(c).encode(encoding, "replace").decode(encoding) != c for c in commands):
        label += " (some characters are escaped here; --json has the exact command)"
    lines = [Text(f"  {printable(command)}", "bold") for command in commands]
    return [_line(console, f"{label}:"), *lines] if lines else []


def _facts(console: Console, facts: Iterable[Fact]) -> list[Text]:
    return [
        _line(console, text, (label.ljust(_LABEL_WIDTH), "dim"), hang=_LABEL_WIDTH)
        for label, text in facts
    ]


def _line(
    console: Console, text: str, lead: tuple[str, str] = ("", ""), style: str = "", hang: int = 2
) -> Text:
    """`lead`, in a style of its own, then `text`. In a pipe it stays one line, for grep."""
    head, head_style = printable(lead[0]), lead[1]
    whole = head + printable(text)
    if console.is_terminal:
        whole = textwrap.fill(
            whole, console.width, subsequent_indent=" " * hang,
            break_long_words=False, break_on_hyphens=False,
        )  # fmt: skip
    line = Text(whole, style)
    line.stylize(head_style, 0, len(head))
    return line


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for header in table.headers:
        header = header.replace(" error", "\nerror").replace(" head", "\nhead")
        grid.add_column(header, justify="right", overflow="fold")
    for number, row in enumerate(table.rows):
        # A word as well as a colour, for logs.
        mark, style = (["over"], "red") if number in table.failed else ([], "")
        grid.add_row(*map(printable, row), *mark, style=style)
    if table.limits:
        grid.add_row(*table.limit_row, style="dim")
    return grid
