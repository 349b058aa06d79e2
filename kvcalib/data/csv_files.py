"""CSV and TSV. Every cell is text: "007" and "NA" stay as they are."""

import csv
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from kvcalib.errors import DataError

from .records import MAX_ROW, NAME_A_COLUMN, Record, is_header
from .text_files import read_lines, refuse_nul

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # `csv` needs one, and text does not hold this one
_BEFORE_HEADER = re.compile(r'[\s,;|"]*|sep=.\s*')  # empty rows, and Excel's hint
_QUOTE = (
    'Put "..." round a cell that holds a separator, a line break or a quote, and double its quotes.'
)


def read_csv(path: Path, text_column: str | None) -> Iterator[Record]:
    limit = csv.field_size_limit(MAX_ROW)  # process-wide, so it is put back
    try:
        with closing(read_lines(path, newline="")) as lines:
            for number, line in lines:
                if not _BEFORE_HEADER.fullmatch(line):
                    yield from _read_rows(path, number, line, lines, text_column)
    except csv.Error as error:
        raise DataError(f"Cannot read {path}: {error}.", _QUOTE) from error
    finally:
        csv.field_size_limit(limit)


def _read_rows(
    path: Path, start: int, first: str, lines: Iterator[tuple[int, str]], text_column: str | None
) -> Iterator[Record]:
    """`first` is the header, on line `start`, and `lines` are those below it."""
    separator, header = _split_header(f"{path}, line {start}", first, text_column)
    rows = csv.reader(
        (line for _, line in lines),
        delimiter=separator,
        skipinitialspace=_spaced(first, separator),
        strict=True,
    )
    for number, row in enumerate(rows, start + 1):
        where = f"{path}, row {number}"
        cells = [cell.replace("\r\n", "\n") for cell in row]
        if not any(map(str.strip, cells)):
            yield Record(where, {})
        elif len(cells) > len(header):
            raise DataError(
                f"Cannot read {path}: Expected {len(header)} fields in line "
                f"{start + rows.line_num}, saw {len(cells)}.",
                _QUOTE,
            )
        elif len(cells) < len(header):
            raise DataError(
                f"{where} has {len(cells)} of the header's {len(header)} cells: {cells[0]!r:.60}.",
                f"Remove any note or total. {_QUOTE}",
            )
        elif [cell.lstrip("\ufeff") for cell in cells] == header:
            raise DataError(f"{where} repeats the header.", "Remove that row.")
        else:
            yield Record(where, dict(zip(header, cells, strict=True)), "csv")


def _split_header(where: str, line: str, text_column: str | None) -> tuple[str, list[str]]:
    """The separator is the one that gives a column to read. A lone column takes its lines whole."""
    refuse_nul(where, line)
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        spaced = _spaced(line, separator)
        header = next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))
        if not is_header(where, tuple(header), text_column):
            continue
        if header[-1].endswith(("\r", "\n")):
            raise DataError(
                f"{where}: the header does not end on its line.",
                "Remove the line breaks from the columns' names.",
            )
        return separator, header
    raise DataError(
        f"{where} is not a header with {text_column or 'a known column'}: {line.strip()!r:.200}.",
        f"Remove any title row above the header, or add a header. {NAME_A_COLUMN}",
    )


def _spaced(header: str, separator: str) -> bool:
    """A space after every separator of the header is layout, in the rows too."""
    return 0 < header.count(separator) == header.count(f"{separator} ")
