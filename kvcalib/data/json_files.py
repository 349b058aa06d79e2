"""JSON Lines and JSON. Not read through Arrow, which turns date-like text into timestamps."""

from collections.abc import Iterator
from pathlib import Path

from kvcalib.errors import DataError

from .records import Record, parse_json
from .sources import FORMATS
from .text_files import open_text, read_lines, refuse_nul

MAX_DOCUMENT = 2**30
_FIX = (
    "JSON Lines has one object on each line, and no title or comments; a .json file may hold one "
    f"list of them. The extension decides the format: {', '.join(FORMATS)}."
)


def read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in read_lines(path):
        where = f"{path}, line {number}"
        refuse_nul(where, line)
        yield _record(where, parse_json(where, line.strip() or "null", _FIX))


def read_json(path: Path) -> Iterator[Record]:
    """A list of rows, one row, or JSON Lines, which `datasets` and others also name .json."""
    with open_text(path) as stream:
        opening = stream.read(4096).lstrip()
    if not opening.startswith("[") and opening.partition("\n")[0].strip() != "{":
        yield from read_json_lines(path)
        return
    with open_text(path) as stream:
        text = stream.read(MAX_DOCUMENT + 1)
    if len(text) > MAX_DOCUMENT:
        raise DataError(
            f"{path} is one JSON value of over {MAX_DOCUMENT:,} characters, too much to hold.",
            "Save it as JSON Lines, which is streamed.",
        )
    document = parse_json(str(path), text, _FIX)
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield _record(f"{path}, row {number}", {"text": row} if isinstance(row, str) else row)


def _record(where: str, fields: object) -> Record:
    if not isinstance(fields, dict | None):
        raise DataError(f"{where} is not a JSON object.", _FIX)
    return Record(where, fields or {})
