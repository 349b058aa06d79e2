"""A row as it is stored, before any tokenizer sees it."""

from dataclasses import dataclass
from typing import Any

from kvcalib.errors import DataError

MAX_ROW = 32 * 2**20


@dataclass(frozen=True)
class Record:
    """`where` names the file and line, for messages. A blank row has no fields."""

    where: str
    fields: dict[str, Any]


def check_size(where: str, size: int) -> None:
    """`size` is in characters, or in ids."""
    if size > MAX_ROW:
        raise DataError(
            f"{where} is longer than the limit of {MAX_ROW:,} characters or ids in a row.",
            "Split it into rows. In JSON Lines, each row takes a line of its own.",
        )
