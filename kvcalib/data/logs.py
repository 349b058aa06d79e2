"""What logs hold in place of chats: an API's responses, and one message a row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from kvcalib.errors import DataError

from .messages import read_messages
from .records import Record, is_blank, message_columns, parse_json


def answer_in(where: str, response: Any) -> Any:
    """The messages in a response of OpenAI's or Anthropic's API. Any other value stays as it is."""
    document = response
    if isinstance(response, str) and response.lstrip().startswith("{"):
        with suppress(DataError):
            document = parse_json(where, response, "")
    match document:
        case {"body": body} if (answer := answer_in(where, body)) is not body:
            return answer
        case {"choices": [{"message": dict(message)}, *_]}:
            return read_messages(where, [{"role": "assistant"} | message])
        case {"role": "assistant", "content": list(blocks)}:
            return read_messages(where, [{"role": "assistant", "content": blocks}])
        case {"object": "response", "output": list(items)}:
            return read_messages(where, items)
    return response


def as_conversations(records: Iterable[Record]) -> Iterator[Record]:
    """Rows of one message each are joined by their id. Other rows pass.

    A log interleaves its conversations, so all are held until it ends.
    """
    conversations: dict[str, list[tuple[Record, dict[str, Any]]]] = defaultdict(list)
    for record in records:
        columns = message_columns(tuple(record.fields))
        cells = {key: record.fields[name] for key, name in columns.items()}
        cells = {key: value for key, value in cells.items() if not is_blank(value)}
        if not cells:
            yield replace(record, fields={}) if columns else record
        elif "id" not in cells:
            fix = "Give each message the id of its conversation."
            raise DataError(f"{record.where} has no {columns['id']}.", fix)
        else:
            conversations[str(cells.pop("id"))].append((replace(record, fields={}), cells))
    for rows in conversations.values():
        messages = _in_order([{"content": ""} | cells for _, cells in rows])
        first = rows[0][0]
        where = f"The conversation from {first.where}"
        yield replace(first, where=where, fields={"messages": messages})


def _in_order(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By their numbers or ISO times. Without those, as they were stored."""
    places = [str(message.pop("order", None)) for message in messages]
    for parse in (float, datetime.fromisoformat):
        with suppress(ValueError, TypeError):
            keys: list[Any] = list(map(parse, places))
            return [messages[n] for n in sorted(range(len(keys)), key=keys.__getitem__)]
    return messages
