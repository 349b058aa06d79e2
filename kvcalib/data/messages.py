"""Conversations, from the shapes that they are stored in to the one that chat templates take."""

from dataclasses import dataclass
from typing import Any

from kvcalib.errors import DataError

from .records import parse_json

Message = dict[str, Any]

# Many templates drop a message whose role they do not know, so no other role is passed on.
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_PLAIN_ROLES = ("system", "user", "assistant")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FIX = 'Give each message a "role" and a "content", or a "from" and a "value".'


@dataclass(frozen=True)
class Chat:
    """Each message's content is a string. A pair was stored as a prompt and a response."""

    messages: list[Message]
    tools: list[Any]
    is_pair: bool

    def __len__(self) -> int:
        """Characters said, with one for each tool call."""
        return sum(len(m["content"]) + len(m.get("tool_calls", ())) for m in self.messages)


def read_messages(where: str, turns: list[Any]) -> list[Message]:
    """None at all, if every turn is blank."""
    messages = [_message(f"{where}, message {n}", turn) for n, turn in enumerate(turns, 1)]
    return messages if any(m["content"].strip() or "tool_calls" in m for m in messages) else []


def reasoning_of(message: Message) -> str:
    texts = map(message.get, REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Templates differ in which of these two keys they read, so both are set, as vLLM does."""
    return message | {"reasoning_content": reasoning, "reasoning": reasoning}


def _message(where: str, turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise DataError(f"{where} is not an object, but {turn!r:.40}.", _FIX)
    if len(turn) == 2 and turn.get("role") in _PLAIN_ROLES and isinstance(turn.get("content"), str):
        return turn  # a row may have a million of these, and copies would double its memory
    rest = {key: value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role" if "role" in rest else "from", None)).strip().lower()
    if role not in _ROLES:
        raise DataError(f"{where} has the role {role!r:.40}.", f"Use one of {', '.join(_ROLES)}.")
    said = rest.pop("content" if "content" in rest else "value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    said = said or rest.get("refusal", said)
    if said is None and not calls and rest and not turn.keys() & {"content", "value"}:
        raise DataError(f"{where} has no content, only {', '.join(rest):.100}.", _FIX)
    if role == "function_call":
        said, calls = None, said
    message = rest | {"role": _ROLES[role], "content": _text(where, said)}
    if calls := _decoded(where, calls or []):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(where, call) for call in listed]
    reasoning = reasoning_of(message)
    return with_reasoning(message, reasoning) if reasoning else message


def _text(where: str, content: Any) -> str:
    """Parts are joined by a line break. A template for strings would print their `repr`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            kind = part.get("type", part) if isinstance(part, dict) else part
            raise DataError(
                f"{where} has content that is not text: {kind!r:.40}.",
                "Only the text decoder is calibrated: remove images, audio and other parts.",
            )
        texts.append(text)
    return "\n".join(texts)


def _tool_call(where: str, call: Any) -> dict[str, Any]:
    """The OpenAI API stores arguments as a JSON string, and templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise DataError(f"{where} has a tool call without a name.", "Correct that row.")
    arguments = _decoded(where, function.get("arguments") or {})
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _decoded(where: str, value: Any) -> Any:
    if isinstance(value, str):
        return parse_json(f"{where}: a tool call", value, "Correct that row.")
    return value
