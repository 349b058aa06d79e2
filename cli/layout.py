"""Lines and tables for a terminal or a log. Control codes in any text are spelled out."""

from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import table as tables
from rich.console import Console, RenderableType
from rich.text import Text

from kvcalib.report.tables import Table
from kvcalib.report.wording import Fact, printable

# What is printed together, between blank lines.
Block = Sequence[RenderableType]

_UNWRAPPED = 1 << 16  # columns


def write(blocks: Iterable[Block], stream: TextIO) -> None:
    """In a pipe nothing wraps, so that grep finds a whole message."""
    console = Console(file=stream, width=None if stream.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        for block in filter(None, blocks):
            for part in block:
                console.print(part, soft_wrap=getattr(part, "no_wrap", False) is True)
            console.print()
    print("\n".join(map(str.rstrip, captured.get().rstrip().split("\n"))), file=stream)


def line(lead: str, style: str = "bold", rest: str = "") -> Text:
    return Text.assemble((printable(lead), style), printable(rest))


def command(text: str) -> Text:
    """It is never wrapped: it is there to be copied."""
    return Text(f"  {printable(text)}", no_wrap=True)


def facts(labelled: Iterable[Fact]) -> tables.Table:
    shown = tables.Table.grid(tables.Column(min_width=11), tables.Column(overflow="fold"))
    for label, text in labelled:
        shown.add_row(line(label, "dim"), line(text, ""))
    return shown


def grid(table: Table) -> tables.Table:
    """A header of several words takes two lines. A row that fails says so, for logs."""
    shown = tables.Table(box=None, pad_edge=False)
    for number, header in enumerate([*table.headers, *[""] * bool(table.failed)]):
        stacked = Text("\n".join(header.rsplit(" ", 1)))
        shown.add_column(stacked, justify="right" if number else "left", overflow="fold")
    for number, row in enumerate(table.rows):
        cells, style = ([*row, "over"], "bold red") if number in table.failed else (row, "")
        shown.add_row(*(line(cell, style) for cell in cells))
    if table.limits:
        shown.add_row(*(line(cell, "dim") for cell in table.limit_row))
    return shown
