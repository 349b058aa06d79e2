"""Rows that a Python program passes as dictionaries."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kvcalib.errors import DataError

from .records import Record
from .sources import IN_MEMORY


def read_rows(rows: Iterable[object]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        where = f"{IN_MEMORY}, row {number}"
        if not isinstance(row, Mapping | None):
            raise DataError(
                f"{where} is {type(row).__name__}, not a dictionary.",
                'Give each row as a dictionary, such as {"text": "..."}.',
            )
        yield Record(where, _as_json(row or {}))


def _as_json(value: Any) -> Any:
    """A copy with the types that a JSON file would give: tuples, arrays and tensors are lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _as_json(item) for item in value]
    return value
