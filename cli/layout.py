"""Lines and tables for a terminal or a log. Any text may be given: control codes are spelled out.

rich is not used here, since importing it adds a tenth to the time of a static check.
"""

import os
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TextIO

import typer

from kvcalib.report.tables import Table
from kvcalib.report.wording import Fact, printable

_STYLES: dict[str, dict[str, Any]] = {
    "bold": {"bold": True},
    "dim": {"dim": True},
    "red": {"fg": "red", "bold": True},
    "yellow": {"fg": "yellow", "bold": True},
    "green": {"fg": "green", "bold": True},
    "cyan": {"fg": "cyan"},
}
_LABEL_WIDTH = 11


@dataclass(frozen=True)
class Line:
    """`lead` in a style, then plain `text`. It wraps with an indent of `hang`, or never if None."""

    lead: str = ""
    style: str = "bold"
    text: str = ""
    hang: int | None = 2


# What is printed together, between blank lines.
Block = Sequence[Line]


def _columns() -> int:
    return shutil.get_terminal_size().columns


def write(blocks: Iterable[Block], stream: TextIO) -> None:
    """In a pipe nothing wraps, so that grep finds a whole message."""
    width = _columns() if stream.isatty() else None
    paragraphs = ("\n".join(_drawn(line, width) for line in block) for block in blocks if block)
    typer.echo("\n\n".join(paragraphs), stream, color=False if os.environ.get("NO_COLOR") else None)


def facts(labelled: Iterable[Fact]) -> list[Line]:
    return [Line(label.ljust(_LABEL_WIDTH), "dim", text, _LABEL_WIDTH) for label, text in labelled]


def grid(table: Table) -> list[Line]:
    """A header of several words takes two lines. A row that fails says so, for logs."""
    stacked = (header.rsplit(" ", 1)[::-1] for header in table.headers)
    headers = list(zip_longest(*stacked, fillvalue=""))[::-1]
    rows = [[printable(cell) for cell in row] for row in table.rows]
    limits = [table.limit_row] if table.limits else []
    widths = [max(map(len, column)) for column in zip(*headers, *rows, *limits, strict=True)]

    def joined(cells: Sequence[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])

    lines = [Line(joined(header).rstrip(), hang=None) for header in headers]
    for number, row in enumerate(map(joined, rows)):
        failed, plain = Line(f"{row}  over", "red", hang=None), Line(text=row, hang=None)
        lines.append(failed if number in table.failed else plain)
    return lines + [Line(joined(row).rstrip(), "dim", hang=None) for row in limits]


def fits(block: Block) -> bool:
    return all(len(line.lead + line.text) <= _columns() for line in block)


def _drawn(line: Line, width: int | None) -> str:
    lead, text = printable(line.lead), printable(line.text)
    whole = lead + text
    if width and line.hang is not None:
        whole = textwrap.fill(
            whole, width, subsequent_indent=" " * line.hang,
            break_long_words=False, break_on_hyphens=False,
        )  # fmt: skip
    if not lead:
        return whole
    end = len(lead) if text else len(whole)
    return typer.style(whole[:end], **_STYLES[line.style]) + whole[end:]
