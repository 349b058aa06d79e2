"""A row's cells as text, lists and token ids, whatever the format that stored them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from kvcalib.errors import DataError

from .json_files import parse_json
from .records import ANSWERS, HISTORY, PROMPTS, REASONING, Record, is_blank, without_nulls
from .rows import Row

_ID_LIST = re.compile(r"\s*\[\s*-?\d[-\d,\s]*\]\s*")
_OBJECT_LIST = re.compile(r"\s*\[\s*\{")
_SETTINGS = {"on", "off", "true", "false", "enabled", "disabled", "low", "medium", "high"}
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))


def read_cells(record: Record, columns: Mapping[str, str]) -> dict[str, Any]:
    """Those that are not blank, by meaning, as JSON Lines would hold them."""
    cells = {}
    for meaning, name in columns.items():
        value = record.fields[name]
        if record.storage == "arrow":
            value = without_nulls(value)
        if meaning == HISTORY or (meaning in (*PROMPTS, *ANSWERS) and is_csv_chat(record, value)):
            with suppress(DataError):  # the row may not need this column
                value = as_list(record.where, name, value)
        if not is_blank(value) and not (meaning in REASONING and _is_setting(value)):
            cells[meaning] = value
    return cells


def as_ids(where: str, name: str, items: list[Any], mask: Any) -> Row:
    fix = "Give one flat list of token ids in each row."
    if set(map(type, items)) - {int}:
        wrong = next(item for item in items if type(item) is not int)
        raise DataError(f"{where}: {wrong!r:.40} in {name} is not a token id.", fix)
    try:
        ids = np.array(items, np.int32)
    except OverflowError as error:
        raise DataError(f"{where}: {name} has a number too large for a token id.", fix) from error
    return ids if mask is None else _unpadded(where, ids, as_list(where, "attention_mask", mask))


def as_text(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise DataError(
            f"{where}: {name} is not text, but {value!r:.40}.",
            "Store it as a string, or choose another column with --text-column.",
        )
    return value


def as_list(where: str, name: str, value: Any) -> list[Any]:
    fix = "Store it as a list, or in CSV as a JSON list."
    items = parse_json(f"{where}: {name}", value, fix) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise DataError(f"{where}: {name} is not a list.", fix)
    return items


def first_present(cells: dict[str, Any], meanings: tuple[str, ...]) -> str | None:
    return next((meaning for meaning in meanings if meaning in cells), None)


def holds_list(record: Record, value: Any) -> bool:
    """Outside CSV, ids would be stored as a list, so the string "[1, 2]" is text."""
    if not isinstance(value, str):
        return isinstance(value, list)
    return _spells_messages(value) or bool(record.storage == "csv" and _ID_LIST.fullmatch(value))


def is_csv_chat(record: Record, value: Any) -> bool:
    """CSV has no lists, so its cells spell them in JSON."""
    return record.storage == "csv" and isinstance(value, str) and _spells_messages(value)


def _unpadded(where: str, ids: Row, mask: list[Any]) -> Row:
    fix = "Give a 0 or a 1 for each id, or remove the mask along with the padding."
    if len(mask) != len(ids):
        raise DataError(f"{where}: attention_mask is {len(mask):,} long, not {len(ids):,}.", fix)
    if mask.count(1) + mask.count(0) != len(ids):
        wrong = next(item for item in mask if item not in (0, 1))
        raise DataError(f"{where}: attention_mask holds {wrong!r:.40}.", fix)
    return ids[np.array(mask, bool)] if 0 in mask else ids


def _spells_messages(text: str) -> bool:
    """Python's quotes count too, so that such a cell is refused, and not taken for prose."""
    return bool(_OBJECT_LIST.match(text)) and any(
        all(re.search(rf"""["']{key}["']\s*:""", text) for key in keys) for keys in _MESSAGE_KEYS
    )


def _is_setting(value: Any) -> bool:
    """Requests and some data sets use a column named `reasoning` to switch it on."""
    return not isinstance(value, str) or value.lower() in _SETTINGS
