"""Read a source's rows as they are stored, before any tokenizer sees them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DataError

_FIX = 'Give JSON Lines: on each line one object with "text", "messages" or "input_ids".'


@dataclass(frozen=True)
class Record:
    """`where` names the file and line, for messages."""

    where: str
    fields: dict[str, Any]


def read_records(source: str | Path) -> Iterator[Record]:
    try:
        with Path(source).open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                yield _parse(f"{source}, line {number}", line)
    except UnicodeDecodeError as error:
        raise DataError(f"{source} is not UTF-8 text.", "Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"Cannot read {source}: {error.strerror}.", _FIX) from error


def _parse(where: str, line: str) -> Record:
    try:
        fields = json.loads(line.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not JSON: {error}.", _FIX) from error
    if not isinstance(fields, dict | None):
        raise DataError(f"{where} is not a JSON object.", _FIX)
    return Record(where, fields or {})
