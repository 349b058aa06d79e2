"""Conversations, from the shapes that they are stored in to the one that chat templates take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvcalib.errors import DataError

from .records import parse_json

Message = dict[str, Any]

# Many templates drop a message whose role they do not know, so no other role is passed on.
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= {"customer": "user", "prompter": "user", "agent": "assistant", "bot": "assistant"}
_MEDIA = {"image": "images", "audio": "audio", "video": "video"}
_LEFT_OUT = "kvcalib_left_out"
_PLAIN_ROLES = ("system", "user", "assistant")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FIX = 'Give each message a "role" and a "content", or a "from" and a "value".'


@dataclass(frozen=True)
class Chat:
    """Each message's content is a string. A pair was stored as a prompt and a response.

    `left_out` has the kinds of parts, such as "images", that were stored beside the text.
    """

    messages: list[Message]
    tools: list[Any]
    is_pair: bool
    left_out: frozenset[str] = frozenset()

    @staticmethod
    def of(messages: list[Message], tools: list[Any], is_pair: bool) -> "Chat":
        """From what `read_messages` gives."""
        left_out = frozenset(kind for m in messages for kind in m.pop(_LEFT_OUT, ()))
        return Chat(messages, list(map(_tool, tools)), is_pair, left_out)

    def __len__(self) -> int:
        """Characters said, with one for each tool call."""
        return sum(len(m["content"]) + len(m.get("tool_calls", ())) for m in self.messages)


def read_messages(where: str, turns: list[Any]) -> list[Message]:
    """None at all, if every turn is blank."""
    messages = [
        _message(f"{where}, message {n}", each)
        for n, turn in enumerate(turns, 1)
        for each in _as_openai_chat(turn)
    ]
    return messages if any(m["content"].strip() or "tool_calls" in m for m in messages) else []


def reasoning_of(message: Message) -> str:
    texts = map(message.get, REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Templates differ in which of these two keys they read, so both are set, as vLLM does."""
    return message | {"reasoning_content": reasoning, "reasoning": reasoning}


def _as_openai_chat(turn: Any) -> Iterator[Any]:
    """Anthropic's blocks and the Responses API's items, as the messages that vLLM makes of them."""
    match turn:
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            yield {"role": "assistant", "tool_calls": [_call(call_id, name, arguments)]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            yield {"role": "tool", "tool_call_id": call_id, "content": output}
        case {"type": "reasoning"} if "role" not in turn:
            pass  # encrypted, or only a summary
        case {"content": [_, *_] as blocks}:
            parts, added = [], dict[str, Any]()
            for block in blocks:
                match block:
                    case {"type": "tool_result"}:
                        result = {"tool_call_id": block.get("tool_use_id")}
                        yield {"role": "tool", **result, "content": block.get("content")}
                    case {"type": "tool_use", "name": name}:
                        call = _call(block.get("id"), name, block.get("input"))
                        added.setdefault("tool_calls", []).append(call)
                    case {"type": "thinking", "thinking": str(thought)}:
                        added["reasoning"] = added.get("reasoning", "") + thought
                    case _:
                        parts.append(block)
            if parts or added:
                yield turn | added | {"content": parts}
        case _:
            yield turn


def _call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _tool(tool: Any) -> Any:
    """Anthropic's definition of a tool, as OpenAI's."""
    if not isinstance(tool, dict) or "input_schema" not in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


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
    text, left_out = _text(where, said)
    message = rest | {"role": _ROLES[role], "content": text}
    if left_out:
        message[_LEFT_OUT] = left_out
    if calls := _decoded(where, calls or []):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(where, call) for call in listed]
    reasoning = reasoning_of(message)
    return with_reasoning(message, reasoning) if reasoning else message


def _text(where: str, content: Any) -> tuple[str, set[str]]:
    """Parts of text, joined by a line break, and the kinds of the other parts."""
    texts, others = [], set()
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                media = (name for word, name in _MEDIA.items() if word in kind)
                others.add(next(media, "parts that are not text"))
            case _:
                raise DataError(f"{where} has content that is not text: {part!r:.40}.", _FIX)
    return "\n".join(texts), others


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
