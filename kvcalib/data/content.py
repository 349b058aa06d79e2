"""What a record says: a text, a chat or token ids."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcalib.errors import DataError

from .logs import answer_in
from .messages import Chat, Message, read_messages, reasoning_of, with_reasoning
from .records import (
    ANSWERS,
    CONTEXTS,
    HISTORY,
    PROMPTS,
    REASONING,
    RESPONSES,
    SYSTEMS,
    TEXT_COLUMN,
    WHOLE_ROW,
    Record,
    check_size,
    find_columns,
    is_blank,
    parse_json,
    unwrap,
    without_nulls,
)
from .rows import Row

_ID_LIST = re.compile(r"\s*\[\s*-?\d[-\d,\s]*\]\s*")
_OBJECT_LIST = re.compile(r"\s*\[\s*\{")
_SETTINGS = {"on", "off", "true", "false", "enabled", "disabled", "low", "medium", "high"}
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))


@dataclass(frozen=True)
class Content:
    """`cells` are the row's other known columns, by meaning, which `value` may not hold."""

    where: str
    value: str | Chat | Row
    cells: tuple[tuple[str, Any], ...] = ()


def content_of(record: Record, text_column: str | None) -> Content | None:
    """None for a row that is null, blank or all padding."""
    record, text_column = unwrap(record, text_column)
    if all(map(is_blank, record.fields.values())):
        return None
    where = record.where
    columns = find_columns(where, tuple(record.fields), text_column)
    cells = _read_cells(record, columns)
    if meaning := _first_present(cells, (TEXT_COLUMN, *WHOLE_ROW)):
        value = _whole_row(record, columns[meaning], cells.pop(meaning), cells)
    elif columns.keys() & PROMPTS and columns.keys() & RESPONSES:
        value = _pair(record, cells)
    else:
        return None
    check_size(where, len(value))
    # Ids stand for their whole row, and whoever names a column of text wants that text alone.
    alone = isinstance(value, np.ndarray) or (text_column and isinstance(value, str))
    return Content(where, value, () if alone else tuple(cells.items())) if len(value) else None


def _whole_row(record: Record, name: str, value: Any, cells: dict[str, Any]) -> str | Chat | Row:
    """A known name decides how its column is read; under any other, the value does."""
    where, kind = record.where, name.strip().lower()
    if kind == "text" or (kind not in WHOLE_ROW and not _holds_list(record, value)):
        return _as_text(where, name, value)
    items = _as_list(where, name, value)
    if kind == "input_ids" or (kind not in WHOLE_ROW and isinstance(items[0], int)):
        return _as_ids(where, name, items, cells.get("attention_mask"))
    messages = read_messages(where, items)
    if messages and all(message["role"] in ("system", "developer") for message in messages):
        messages += _next_turns(where, _first_present(cells, PROMPTS), cells, "user")
    if messages and messages[-1]["role"] != "assistant":
        messages += _next_turns(where, _first_present(cells, ANSWERS), cells, "assistant")
    return _chat(where, messages, cells, is_pair=False)


def _next_turns(where: str, meaning: str | None, cells: dict[str, Any], role: str) -> list[Message]:
    """A column beside a conversation, as its next turns. It may be a label instead: then none."""
    value = cells[meaning] if meaning else []
    turns = [{"role": role, "content": value}] if isinstance(value, str) else value
    with suppress(DataError):
        messages = read_messages(where, turns if isinstance(turns, list) else [turns])
        if messages and messages[0]["role"] == role:
            return messages
    return []


def _pair(record: Record, cells: dict[str, Any]) -> Chat:
    where = record.where
    prompt, response = _first_present(cells, PROMPTS), _first_present(cells, RESPONSES)
    asked = [name for name in dict.fromkeys((prompt, *CONTEXTS)) if name and name in cells]
    turns: list[Any] = []
    for role, names in (("user", asked), ("assistant", [response] if response else [])):
        only = cells[names[0]] if len(names) == 1 else None
        if isinstance(only, list) or _is_csv_chat(record, only):
            turns += _as_list(where, names[0], only)
        elif names:
            text = "\n\n".join(_as_text(where, name, cells[name]) for name in names)
            turns.append({"role": role, "content": text})
    messages = read_messages(where, turns)
    if messages and messages[0]["role"] == "user" and HISTORY in cells:
        messages = _history(where, cells[HISTORY]) + messages
    return _chat(where, messages, cells, is_pair=True)


def _history(where: str, value: Any) -> list[Message]:
    """Earlier turns, as messages or as [prompt, response] lists. Anything else gives none."""
    with suppress(DataError):
        turns = []
        for item in _as_list(where, HISTORY, value):
            if isinstance(item, list) and len(item) == 2:
                turns += [{"role": "user", "content": item[0]}]
                turns += [{"role": "assistant", "content": item[1]}]
            else:
                turns.append(item)
        return read_messages(where, turns)
    return []


def _chat(where: str, messages: list[Message], cells: dict[str, Any], *, is_pair: bool) -> Chat:
    if messages and messages[0]["role"] != "system" and (system := _first_present(cells, SYSTEMS)):
        turn = {"role": "system", "content": cells[system]}
        messages[:0] = read_messages(f"{where}, {system}", [turn])
    if messages and messages[-1]["role"] == "assistant" and not reasoning_of(messages[-1]):
        reasoning = cells.get(_first_present(cells, REASONING) or "")
        if reasoning and reasoning.strip() not in messages[-1]["content"]:
            messages[-1] = with_reasoning(messages[-1], reasoning)
    return Chat.of(messages, _tools(where, cells), is_pair)


def _tools(where: str, cells: dict[str, Any]) -> list[Any]:
    """The OpenAI API's older `functions` are tools without their wrapping."""
    if "tools" in cells:
        return _as_list(where, "tools", cells["tools"])
    with suppress(DataError):
        functions = _as_list(where, "functions", cells.get("functions", []))
        return [{"type": "function", "function": f} for f in functions if isinstance(f, dict)]
    return []


def _read_cells(record: Record, columns: Mapping[str, str]) -> dict[str, Any]:
    """Those that are not blank, by meaning, as JSON Lines would hold them."""
    cells = {}
    for meaning, name in columns.items():
        value = record.fields[name]
        if record.storage == "arrow":
            value = without_nulls(value)
        if meaning in ANSWERS:
            value = answer_in(f"{record.where}, {name}", value)
        if meaning == HISTORY or (meaning in (*PROMPTS, *ANSWERS) and _is_csv_chat(record, value)):
            with suppress(DataError):  # the row may not need this column
                value = _as_list(record.where, name, value)
        if not is_blank(value) and not (meaning in REASONING and _is_setting(value)):
            cells[meaning] = value
    return cells


def _as_ids(where: str, name: str, items: list[Any], mask: Any) -> Row:
    fix = "Give one flat list of token ids in each row."
    if set(map(type, items)) - {int}:
        wrong = next(item for item in items if type(item) is not int)
        raise DataError(f"{where}: {wrong!r:.40} in {name} is not a token id.", fix)
    try:
        ids = np.array(items, np.int32)
    except OverflowError as error:
        raise DataError(f"{where}: {name} has a number too large for a token id.", fix) from error
    return ids if mask is None else _unpadded(where, ids, _as_list(where, "attention_mask", mask))


def _as_text(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise DataError(
            f"{where}: {name} is not text, but {value!r:.40}.",
            "Store it as a string, or choose another column with --text-column.",
        )
    return value


def _as_list(where: str, name: str, value: Any) -> list[Any]:
    fix = "Store it as a list, or in CSV as a JSON list."
    items = parse_json(f"{where}: {name}", value, fix) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise DataError(f"{where}: {name} is not a list.", fix)
    return items


def _first_present(cells: dict[str, Any], meanings: tuple[str, ...]) -> str | None:
    return next((meaning for meaning in meanings if meaning in cells), None)


def _holds_list(record: Record, value: Any) -> bool:
    """Outside CSV, ids would be stored as a list, so the string "[1, 2]" is text."""
    if not isinstance(value, str):
        return isinstance(value, list)
    return _spells_messages(value) or bool(record.storage == "csv" and _ID_LIST.fullmatch(value))


def _is_csv_chat(record: Record, value: Any) -> bool:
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
