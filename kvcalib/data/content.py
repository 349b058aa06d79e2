"""What a record says: a text, a chat or token ids."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcalib.errors import DataError

from .json_files import parse_json
from .messages import Chat, read_messages
from .records import (
    CONTEXTS,
    PROMPTS,
    RESPONSES,
    SYSTEMS,
    TEXT_COLUMN,
    WHOLE_ROW,
    Record,
    check_size,
    find_columns,
)
from .rows import Row


@dataclass(frozen=True)
class Content:
    where: str
    value: str | Chat | Row


def content_of(record: Record, text_column: str | None) -> Content | None:
    """None for a row that is null, blank or all padding."""
    if all(map(_blank, record.fields.values())):
        return None
    columns = find_columns(record.where, tuple(record.fields), text_column)
    values = {meaning: record.fields[name] for meaning, name in columns.items()}
    cells = {meaning: value for meaning, value in values.items() if not _blank(value)}
    if meaning := _first(cells, (TEXT_COLUMN, *WHOLE_ROW)):
        value = _whole_row(record.where, columns[meaning], cells[meaning], cells)
    elif columns.keys() & PROMPTS and columns.keys() & RESPONSES:
        value = _pair(record.where, cells)
    else:
        return None
    check_size(record.where, len(value))
    return Content(record.where, value) if len(value) else None


def _whole_row(where: str, name: str, value: Any, cells: dict[str, Any]) -> str | Chat | Row:
    """A known name decides how its column is read; under any other, the value does."""
    kind = name.strip().lower()
    if kind == "text" or (kind not in WHOLE_ROW and not isinstance(value, list)):
        return _text(where, name, value)
    items = _list(where, name, value)
    if kind == "input_ids" or (kind not in WHOLE_ROW and isinstance(items[0], int)):
        return _ids(where, name, items, cells.get("attention_mask"))
    return _chat(where, items, cells, is_pair=False)


def _pair(where: str, cells: dict[str, Any]) -> Chat:
    prompt, response = _first(cells, PROMPTS), _first(cells, RESPONSES)
    asked = [name for name in dict.fromkeys((prompt, *CONTEXTS)) if name and name in cells]
    turns: list[Any] = []
    for role, names in (("user", asked), ("assistant", [response] if response else [])):
        if len(names) == 1 and isinstance(cells[names[0]], list):
            turns += cells[names[0]]
        elif names:
            text = "\n\n".join(_text(where, name, cells[name]) for name in names)
            turns.append({"role": role, "content": text})
    return _chat(where, turns, cells, is_pair=True)


def _chat(where: str, turns: list[Any], cells: dict[str, Any], *, is_pair: bool) -> Chat:
    messages = read_messages(where, turns)
    if messages and messages[0]["role"] != "system" and (system := _first(cells, SYSTEMS)):
        messages.insert(0, {"role": "system", "content": _text(where, system, cells[system])})
    return Chat(messages, _list(where, "tools", cells.get("tools", [])), is_pair)


def _ids(where: str, name: str, items: list[Any], mask: Any) -> Row:
    fix = "Give one flat list of token ids in each row."
    if set(map(type, items)) - {int}:
        wrong = next(item for item in items if type(item) is not int)
        raise DataError(f"{where}: {wrong!r:.40} in {name} is not a token id.", fix)
    try:
        ids = np.array(items, np.int32)
    except OverflowError as error:
        raise DataError(f"{where}: {name} has a number too large for a token id.", fix) from error
    if mask is None:
        return ids
    mask = _list(where, "attention_mask", mask)
    if len(mask) != len(ids) or mask.count(1) + mask.count(0) != len(ids):
        raise DataError(
            f"{where}: attention_mask is not a 0 or a 1 for each of the {len(ids):,} ids.",
            "Correct the mask, or remove it along with the padding.",
        )
    return ids[np.array(mask, bool)] if 0 in mask else ids


def _text(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise DataError(
            f"{where}: {name} is not text, but {value!r:.40}.",
            "Store it as a string, or choose another column with --text-column.",
        )
    return value


def _list(where: str, name: str, value: Any) -> list[Any]:
    """A table's cell holds a list as JSON."""
    fix = "Store it as a list, or in CSV as a JSON list."
    items = parse_json(f"{where}: {name}", value, fix) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise DataError(f"{where}: {name} is not a list.", fix)
    return items


def _first(cells: dict[str, Any], meanings: tuple[str, ...]) -> str | None:
    return next((meaning for meaning in meanings if meaning in cells), None)


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))
