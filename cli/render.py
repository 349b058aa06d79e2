"""Results for a person at a terminal. Text from checkpoints and servers is never read as markup."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from kvcalib.findings import Finding, FindingGroup, group_findings, layer_faults, spans
from kvcalib.prediction import Prediction
from kvcalib.report import tables, wording
from kvcalib.report.tables import Table
from kvcalib.report.wording import figure, printable
from kvcalib.results import Quality, Result

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}
_MOST_ROWS = 12  # of a layer table, so that the verdict and its causes share a screen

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
    _print(console, _finding(console, FindingGroup(finding)))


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
            yield [_grid(tables.position_table(quality))]
            yield _quality(console, prediction, quality)
    if result.plan:
        facts = tables.plan_facts(result.plan).items()
        yield [_line(console, f"{label + ':':10}{text}", hang=10) for label, text in facts]
    if result.server:
        yield [_grid(tables.server_table(result.server))]
    # The gravest come last, beside the verdict.
    groups = sorted(
        group_findings(result.findings), key=lambda f: -list(_STYLES).index(f.finding.severity)
    )
    yield [line for entry in groups for line in _finding(console, entry)]
    yield _verdict(console, result)


def _heading(console: Console, prediction: Prediction) -> Text:
    title = f"{prediction.engine} {prediction.version}"
    outcome = f"{prediction.kv_cache_dtype} cache on {prediction.backend}"
    outcome = outcome if prediction.loads else "does not load"
    return _line(console, f": {outcome} ({wording.BASES[prediction.basis]})", (title, "bold"))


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
        whole, *parts = (Table(t.headers, [t.rows[i] for i in shown]) for t in (whole, *parts))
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
    return Table(layers.headers, rows)


def _quality(console: Console, prediction: Prediction, quality: Quality) -> Block:
    interval = f" ({wording.interval(quality.kl_interval)})" if quality.kl_interval else ""
    agreement = f"; top-1 agreement {wording.percent(quality.top1_agreement)}"
    tested = f"{quality.tokens:,} held-out tokens, up to position {quality.longest_position:,}"
    decode, unscaled = figure(quality.kl_decode), figure(quality.kl_unscaled)
    return [
        _line(console, f"{tested}, on the {quality.kernel} kernel"),
        _line(console, interval + agreement, (f"KL {figure(quality.kl)}", "bold")),
        _line(console, f"KL in decode {decode}; at scale 1.0, {unscaled}"),
        _line(console, wording.gain(quality, prediction), hang=0),
    ]


def _finding(console: Console, entry: FindingGroup) -> Block:
    finding, place = entry.finding, f" ({entry.place})" if entry.place else ""
    label = (f"{finding.severity} {finding.code}", _STYLES[finding.severity])
    line = _line(console, f"{place}: {finding.message}", label)
    return [line, _line(console, f"  {finding.fix}", style="dim")] if finding.fix else [line]


def _verdict(console: Console, result: Result) -> Block:
    scope = wording.scope(result)
    passed = ("PASSED", "bold" if scope else "bold green")
    rest = f" ({scope})." if scope else "."
    rest += f" Written to {result.output}." if result.output else ""
    lines = [_line(console, rest, passed if result.ok else ("FAILED", "bold red"))]
    launches = {wording.launch_label(result): [p.serve_command for p in result.engines.values()]}
    if advice := result.advice:
        label = (
            f"With {len(advice.skip_layers)} of the layers in 16 bits, at KL {figure(advice.kl)}"
        )
        launches[label] = [advice.serve_command]
    for label, commands in launches.items():
        if commands:
            # A command is never wrapped: it is there to be copied.
            lines += [Text(f"{label}:"), *(Text(f"  {printable(c)}", "bold") for c in commands)]
    return lines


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
        grid.add_column(header.replace(" error", "\nerror"), justify="right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(printable, row))
    return grid
