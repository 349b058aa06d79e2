"""Content below a row's top level: at a dotted --text-column, or in an OpenAI batch request."""

from dataclasses import replace
from typing import Any

from kvcalib.errors import DataError

from .json_files import parse_json
from .records import (
    REQUEST,
    TEXT_COLUMN,
    Record,
    find_columns,
    has_content_column,
    is_blank,
    same_name,
)


def unwrap(record: Record, text_column: str | None) -> tuple[Record, str | None]:
    """The object that holds the content, as a row, and the column of it to read."""
    return _follow_path(record, text_column) if text_column else _open_request(record)


def _follow_path(record: Record, path: str) -> tuple[Record, str]:
    """Tools, a system prompt and a response are taken from each level, and the innermost win."""
    while not all(map(is_blank, record.fields.values())):
        columns = dict(find_columns(record.where, tuple(record.fields), path))
        name = columns.pop(TEXT_COLUMN)
        if same_name(name, path):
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
    """A request's body is the row, unless the row has content of its own."""
    body = record.fields.get(REQUEST)
    if is_blank(body):
        return record, None
    filled = tuple(name for name, value in record.fields.items() if not is_blank(value))
    if has_content_column(record.where, filled, None):
        return record, None
    where = f"{record.where}, {REQUEST}"
    if isinstance(body, str) and body.lstrip().startswith("{") and "custom_id" in record.fields:
        body = parse_json(where, body, "Correct that row.")
    if not isinstance(body, dict):
        return record, None
    fields = {name: value for name, value in body.items() if value is not None}
    if "messages" in fields or not fields.keys() & {"prompt", "input"}:
        return replace(record, where=where, fields=body), None
    if "input" in fields and fields.keys() & {"instructions", "tools"}:  # the Responses API
        said = fields["input"]
        turns = [{"role": "user", "content": said}] if isinstance(said, str) else said
        fields |= {"input": turns, "system": fields.get("instructions")}
    return replace(record, where=where, fields=fields), "input" if "input" in fields else "prompt"
