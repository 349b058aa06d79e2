"""A row as it is stored, and where in it the content is."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from kvcalib.errors import DataError

MAX_ROW = 32 * 2**20

# What a column can mean, in order of preference. One of the first group holds a whole row.
WHOLE_ROW = ("input_ids", "messages", "conversations", "conversation", "text")
PROMPTS = ("prompt", "instruction", "question", "input")
CONTEXTS = ("input", "context")
RESPONSES = ("response", "completion", "output", "answer")
SYSTEMS = ("system", "system_prompt")
ANSWERS = (*RESPONSES, "chosen")
REASONING = ("reasoning_content", "reasoning", "thinking")
HISTORY = "history"
TEXT_COLUMN = "--text-column"
# Where a row keeps an API's request, and a column that it then has too.
_REQUESTS = {"body": "custom_id", "request": "response", "params": "custom_id"}
# The columns of a row that is one message. It has the first three.
_MESSAGE = {
    "id": ("conversation_id", "session_id", "thread_id", "chat_id", "dialogue_id"),
    "role": ("role",),
    "content": ("content", "text", "message"),
    "order": ("message_index", "turn_index", "turn", "timestamp", "created_at"),
    **{key: (key,) for key in ("tool_calls", "tool_call_id", "name", *REASONING)},
}
# What is read beside any column, even the one that --text-column names.
_EXTRAS = ("attention_mask", "tools", "functions", *SYSTEMS, *ANSWERS, *REASONING)
_KNOWN = (*WHOLE_ROW, *PROMPTS, *CONTEXTS, HISTORY, *_EXTRAS)

NAME_A_COLUMN = (
    "Name the column to read with --text-column, or use text, messages, conversations, input_ids, "
    "or prompt and response."
)


@dataclass(frozen=True)
class Record:
    """`where` names the file and line, for messages. A blank row has no fields.

    Nor has an `unreadable` one: a line that is not JSON.
    """

    where: str
    fields: dict[str, Any]
    storage: Literal["json", "csv", "arrow"] = "json"
    unreadable: bool = False


def check_size(where: str, size: int) -> None:
    """`size` is in characters, or in ids."""
    if size > MAX_ROW:
        raise DataError(
            f"{where} is longer than the limit of {MAX_ROW:,} characters or ids in a row.",
            "Split it into rows. In JSON Lines, each row takes a line of its own.",
        )


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def parse_json(where: str, text: str, fix: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not JSON: {error}. It starts {text[:40]!r}.", fix) from error


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two equal keys, and say nothing."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} is given twice")
        fields[key] = value
    return fields


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its peers, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [without_nulls(item) for item in value]
    return value


def find_columns(where: str, names: tuple[str, ...], text_column: str | None) -> Mapping[str, str]:
    """The stored name of each column that has a meaning, by that meaning."""
    if not _has_content_column(where, names, text_column):
        raise DataError(
            f"{where} has no {text_column or 'known'} column, only {', '.join(names):.300}.",
            NAME_A_COLUMN,
        )
    return {meaning: found[0] for meaning, found in _matches(names, text_column).items()}


def columns_to_load(where: str, names: tuple[str, ...], text_column: str | None) -> list[str]:
    """The others may hold images or audio, which are slow to read."""
    if not text_column and (columns := message_columns(names)):
        return list(columns.values())
    if text_column or _REQUESTS.keys().isdisjoint(names):
        return list(dict.fromkeys(find_columns(where, names, text_column).values()))
    if not _has_content_column(where, names, None):
        return list(names)  # requests, or a file to refuse with all its columns' names
    known = {name for found in _matches(names, None).values() for name in found}
    return [name for name in names if name in {*known, *_REQUESTS, *_REQUESTS.values()}]


def is_header(where: str, names: tuple[str, ...], text_column: str | None) -> bool:
    is_log = message_columns(names) or any({*pair} <= {*names} for pair in _REQUESTS.items())
    return _has_content_column(where, names, text_column) or bool(is_log and not text_column)


@lru_cache(maxsize=64)
def message_columns(names: tuple[str, ...]) -> Mapping[str, str]:
    """The stored name of each part of a message, if the row is one. A call may lack content."""
    stored = {name.strip().lower().replace("_", "").replace(" ", ""): name for name in names}
    found = {
        key: stored[spelling]
        for key, choices in _MESSAGE.items()
        for choice in reversed(choices)
        if (spelling := choice.replace("_", "")) in stored
    }
    return (
        found if found.keys() >= {"id", "role"} and found.keys() & {"content", "tool_calls"} else {}
    )


def _has_content_column(where: str, names: tuple[str, ...], text_column: str | None) -> bool:
    matches = _matches(names, text_column)
    for found in matches.values():
        if len(found) > 1:
            raise DataError(
                f"{where} has the same column twice: {' and '.join(map(repr, found))}.",
                "Rename one of them.",
            )
    have = matches.keys()
    return bool(have & {TEXT_COLUMN, *WHOLE_ROW} or (have & PROMPTS and have & RESPONSES))


def _same_name(one: str, other: str) -> bool:
    return one.strip().lower() == other.strip().lower()


@lru_cache(maxsize=64)
def _matches(names: tuple[str, ...], text_column: str | None) -> Mapping[str, list[str]]:
    """The columns that have each meaning."""
    chosen = _chosen(names, text_column) if text_column else []
    matches = {
        meaning: [name for name in names if _same_name(name, meaning) and name not in chosen]
        for meaning in (_EXTRAS if text_column else _KNOWN)
    }
    return {meaning: found for meaning, found in (matches | {TEXT_COLUMN: chosen}).items() if found}


def _chosen(names: tuple[str, ...], path: str) -> list[str]:
    """The column that is the longest start of a dotted path. Its exact spelling wins."""
    while path:
        exact = [name for name in names if name == path]
        if found := exact or [name for name in names if _same_name(name, path)]:
            return found
        path = path.rpartition(".")[0]
    return []


def unwrap(record: Record, text_column: str | None) -> tuple[Record, str | None]:
    """The object that holds the content, as a row, and the column of it to read."""
    return _follow_path(record, text_column) if text_column else _open_request(record)


def _follow_path(record: Record, path: str) -> tuple[Record, str]:
    """Tools, a system prompt and a response are taken from each level, and the innermost win."""
    while not all(map(is_blank, record.fields.values())):
        columns = dict(find_columns(record.where, tuple(record.fields), path))
        name = columns.pop(TEXT_COLUMN)
        if _same_name(name, path):
            break
        path, where = path.split(".", name.count(".") + 1)[-1], f"{record.where}, {name}"
        inner = _members(where, record.fields[name], path)
        given = {key.strip().lower() for key, value in inner.items() if not is_blank(value)}
        step = path.split(".")[0].strip().lower()
        outer = {
            meaning: record.fields[column]
            for meaning, column in columns.items()
            if given and meaning not in given and meaning != step
        }
        record = replace(record, where=where, fields=inner | outer)
    return record, path


def _members(where: str, value: Any, path: str) -> dict[str, Any]:
    """A list's items are named by their index. A table's cell holds an object as JSON."""
    fix = "Correct the path in --text-column."
    if is_blank(value):
        return {}
    if isinstance(value, str):
        value = parse_json(where, value, fix)
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        raise DataError(f"{where} has no {path}: it is {value!r:.40}.", fix)
    return value


def _open_request(record: Record) -> tuple[Record, str | None]:
    """A request is the row, with any response beside it, unless the row has content of its own."""
    filled = {name: value for name, value in record.fields.items() if not is_blank(value)}
    name = next((name for name in _REQUESTS if name in filled), None)
    if not name or _has_content_column(record.where, tuple(filled), None):
        return record, None
    where, body = f"{record.where}, {name}", filled[name]
    if isinstance(body, str) and body.lstrip().startswith("{") and _REQUESTS[name] in record.fields:
        body = parse_json(where, body, "Correct that row.")
    if not isinstance(body, dict):
        return record, None
    body = {"response": filled.get("response")} | body if "response" in record.fields else body
    fields = {name: value for name, value in body.items() if value is not None}
    if "messages" in fields or not fields.keys() & {"prompt", "input"}:
        return _open_request(replace(record, where=where, fields=body))
    match fields:
        case {"prompt": str(prompt), "response": {"choices": [{"text": str(rest)}, *_]}}:
            fields["prompt"] = prompt + rest
    if "input" in fields and fields.keys() & {
        "instructions",
        "tools",
        "response",
    }:  # the Responses API
        said = fields["input"]
        turns = [{"role": "user", "content": said}] if isinstance(said, str) else said
        fields |= {"input": turns, "system": fields.get("instructions")}
    return replace(record, where=where, fields=fields), "input" if "input" in fields else "prompt"
