"""JSON Lines and JSON. Not read through Arrow, which turns date-like text into timestamps."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from kvcalib.errors import DataError

from .records import Record, parse_json
from .sources import FORMATS
from .text_files import not_utf8, open_text, read_lines, refuse_nul

MAX_DOCUMENT = 2**30
_MOST_UNREADABLE = 0.1  # lines for each row, beyond a single one
_GIVE_UP_AFTER = 1000
_UNDECODED = re.compile("[\udc80-\udcff]")
_FIX = (
    "JSON Lines has one object on each line, and no title or comments; a .json file may hold one "
    f"list of them. The extension decides the format: {', '.join(FORMATS)}."
)


def read_json_lines(path: Path) -> Iterator[Record]:
    """A log may have a torn line, or a stray one. With many, the file is something else."""
    first, unreadable, rows = None, 0, 0
    for number, line in read_lines(path, errors="surrogateescape"):
        where = f"{path}, line {number}"
        try:
            record = _line(where, line)
        except DataError as error:
            if _is_object(line):
                raise
            first, unreadable = first or error, unreadable + 1
            record = Record(where, {}, unreadable=True)
        rows += bool(record.fields)
        if unreadable > max(rows, _GIVE_UP_AFTER):
            break
        yield record
    if first and unreadable > max(min(rows, 1), _MOST_UNREADABLE * rows):
        raise first


def _line(where: str, line: str) -> Record:
    if not line.isascii() and _UNDECODED.search(line):
        raise not_utf8(where)
    refuse_nul(where, line)
    return _record(where, parse_json(where, line.strip() or "null", _FIX))


def _is_object(line: str) -> bool:
    """Then it is a row with a fault, such as a key given twice, and was not torn."""
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_json(path: Path) -> Iterator[Record]:
    """A list of rows, one row, or JSON Lines, which `datasets` and others also name .json."""
    with open_text(path, errors="replace") as stream:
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
