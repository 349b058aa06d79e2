"""What a record says: a text, a chat or token ids."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcalib.errors import DataError

from .cells import as_ids, as_list, as_text, first_present, holds_list, is_csv_chat, read_cells
from .messages import Chat, Message, read_messages, reasoning_of, with_reasoning
from .nested import unwrap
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
)
from .rows import Row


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
    cells = read_cells(record, columns)
    if meaning := first_present(cells, (TEXT_COLUMN, *WHOLE_ROW)):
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
    if kind == "text" or (kind not in WHOLE_ROW and not holds_list(record, value)):
        return as_text(where, name, value)
    items = as_list(where, name, value)
    if kind == "input_ids" or (kind not in WHOLE_ROW and isinstance(items[0], int)):
        return as_ids(where, name, items, cells.get("attention_mask"))
    messages = read_messages(where, items)
    if messages and all(message["role"] in ("system", "developer") for message in messages):
        messages += _next_turns(where, first_present(cells, PROMPTS), cells, "user")
    if messages and messages[-1]["role"] != "assistant":
        messages += _next_turns(where, first_present(cells, ANSWERS), cells, "assistant")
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
    prompt, response = first_present(cells, PROMPTS), first_present(cells, RESPONSES)
    asked = [name for name in dict.fromkeys((prompt, *CONTEXTS)) if name and name in cells]
    turns: list[Any] = []
    for role, names in (("user", asked), ("assistant", [response] if response else [])):
        only = cells[names[0]] if len(names) == 1 else None
        if isinstance(only, list) or is_csv_chat(record, only):
            turns += as_list(where, names[0], only)
        elif names:
            text = "\n\n".join(as_text(where, name, cells[name]) for name in names)
            turns.append({"role": role, "content": text})
    messages = read_messages(where, turns)
    if messages and messages[0]["role"] == "user" and HISTORY in cells:
        messages = _history(where, cells[HISTORY]) + messages
    return _chat(where, messages, cells, is_pair=True)


def _history(where: str, value: Any) -> list[Message]:
    """Earlier turns, as messages or as [prompt, response] lists. Anything else gives none."""
    with suppress(DataError):
        turns = []
        for item in as_list(where, HISTORY, value):
            if isinstance(item, list) and len(item) == 2:
                turns += [{"role": "user", "content": item[0]}]
                turns += [{"role": "assistant", "content": item[1]}]
            else:
                turns.append(item)
        return read_messages(where, turns)
    return []


def _chat(where: str, messages: list[Message], cells: dict[str, Any], *, is_pair: bool) -> Chat:
    if messages and messages[0]["role"] != "system" and (system := first_present(cells, SYSTEMS)):
        messages.insert(0, {"role": "system", "content": as_text(where, system, cells[system])})
    if messages and messages[-1]["role"] == "assistant" and not reasoning_of(messages[-1]):
        reasoning = cells.get(first_present(cells, REASONING) or "")
        if reasoning and reasoning.strip() not in messages[-1]["content"]:
            messages[-1] = with_reasoning(messages[-1], reasoning)
    return Chat(messages, _tools(where, cells), is_pair)


def _tools(where: str, cells: dict[str, Any]) -> list[Any]:
    """The OpenAI API's older `functions` are tools without their wrapping."""
    if "tools" in cells:
        return as_list(where, "tools", cells["tools"])
    with suppress(DataError):
        functions = as_list(where, "functions", cells.get("functions", []))
        return [{"type": "function", "function": f} for f in functions if isinstance(f, dict)]
    return []
