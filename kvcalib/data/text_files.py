"""CSV, TSV and plain text."""

import csv
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from kvcalib.errors import DataError

from .columns import FIX, readable
from .library import read_csv
from .lines import ENCODING, read_lines
from .records import MAX_ROW, Record

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_PREAMBLE = re.compile(r'[\s,;|"]*|sep=.\s*')
_NOT_PROSE = re.compile(r'version https://git-lfs|\s*\[?\{.*"(text|messages|input_ids)"\s*:')
_QUOTE = (
    'Put "..." round a cell that holds a separator, a line break or a quote, and double its quotes.'
)


def read_text(path: Path) -> Iterator[Record]:
    """One row a line. `datasets` would ignore the encoding of a gzipped file."""
    for number, line in read_lines(path):
        if number == 1 and _NOT_PROSE.match(line[:4096]):
            raise DataError(
                f"{path} holds JSON rows or a Git LFS pointer, not text: it starts {line[:40]!r}.",
                "Name JSON Lines .jsonl; for a pointer, run `git lfs pull`.",
            )
        yield Record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def read_table(path: Path, text_column: str | None) -> Iterator[Record]:
    limit = csv.field_size_limit(MAX_ROW)
    try:
        with closing(read_lines(path)) as lines:
            first = next((line for line in lines if not _PREAMBLE.fullmatch(line[1])), None)
        if first:
            yield from _read_from_header(path, *first, text_column)
    finally:
        csv.field_size_limit(limit)


def _read_from_header(
    path: Path, start: int, line: str, text_column: str | None
) -> Iterator[Record]:
    separator, header = _split_header(f"{path}, line {start}", line, text_column)
    columns = [f"column {index}" for index in range(len(header))]
    # The header is read as a row, or pandas would take a longer row's first cells for an index.
    # Only its Python engine refuses stray quotes and tells a short row from empty cells.
    rows = read_csv(
        path,
        columns,
        _QUOTE,
        header=None,
        skiprows=start - 1,
        sep=separator,
        skipinitialspace=_spaced(line, separator),
        engine="python",
        na_filter=False,
        skip_blank_lines=False,
        encoding=ENCODING,
        chunksize=256,
    )
    if next(rows, None) != header:
        raise DataError(
            f"{path}, line {start}: the header does not end on its line.",
            "Remove the line breaks from the columns' names.",
        )
    for number, row in enumerate(rows, start + 1):
        where = f"{path}, row {number}"
        cells = [cell.replace("\r\n", "\n") for cell in row if cell is not None]
        if not any(map(str.strip, cells)):
            yield Record(where, {})
        elif len(cells) < len(header):
            raise DataError(
                f"{where} has {len(cells)} of the header's {len(header)} cells: {cells[0]!r:.60}.",
                f"Remove any note or total. {_QUOTE}",
            )
        elif [cell.lstrip("\ufeff") for cell in cells] == header:
            raise DataError(f"{where} repeats the header.", "Remove that row.")
        else:
            yield Record(where, dict(zip(header, cells, strict=True)))


def _split_header(where: str, line: str, text_column: str | None) -> tuple[str, list[str]]:
    """The separator is the one that gives a column to read. A lone column takes its lines whole."""
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        spaced = _spaced(line, separator)
        header = next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))
        if readable(where, tuple(header), text_column):
            return separator, header
    raise DataError(
        f"{where} is not a header with {text_column or 'a known column'}: {line.strip()!r:.200}.",
        f"Remove any title row above the header, or add a header. {FIX}",
    )


def _spaced(header: str, separator: str) -> bool:
    """A space after every separator of the header is layout, in the rows too."""
    return 0 < header.count(separator) == header.count(f"{separator} ")
