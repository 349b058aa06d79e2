"""What a row holds that never reaches the model. Each kind is named by a short phrase."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .content import Content
from .messages import REASONING_KEYS, Chat, Message, reasoning_of
from .records import ANSWERS, CONTEXTS, HISTORY, PROMPTS, REASONING, SYSTEMS

MAX_MESSAGES = 4096  # keeps a huge row cheap; later messages are almost always cut off
_COLUMNS = {
    **dict.fromkeys((*PROMPTS, *CONTEXTS), "prompts"),
    **dict.fromkeys(ANSWERS, "answers"),
    **dict.fromkeys(SYSTEMS, "system messages"),
    **dict.fromkeys(REASONING, "reasoning"),
    HISTORY: "earlier turns",
}
_ROLES = {
    "system": "system messages",
    "developer": "system messages",
    "user": "prompts",
    "assistant": "answers",
    "tool": "tool results",
    "ipython": "tool results",
}
_MARKER = re.compile(r"kvcalib(\d+)marker")


def unused_columns(content: Content) -> set[str]:
    """Data sets often repeat a part of the row in another column, and that is no loss."""
    cells = [(_COLUMNS[name], cell) for name, cell in content.cells if name in _COLUMNS]
    if not cells:
        return set()
    if isinstance(content.value, Chat):
        said = [text for m in content.value.messages for text in (m["content"], reasoning_of(m))]
    else:
        said = [str(content.value)]
    whole = set(said)
    return {
        kind
        for kind, cell in cells
        if not all(text in whole or any(text.strip() in s for s in said) for text in _texts(cell))
    }


def dropped_by(render: Callable[[Chat], str], chat: Chat) -> set[str]:
    """Render the chat with a marker in place of each part, and see which markers come out.

    The real text would not tell: templates escape it, and a tool's name or a short answer may
    also stand elsewhere in the row.
    """
    kinds: list[str] = []

    def marker(kind: str) -> str:
        kinds.append(kind)
        return f"kvcalib{len(kinds) - 1}marker"

    messages = [_marked(message, marker) for message in chat.messages[:MAX_MESSAGES]]
    tools = [_renamed(tool, marker("tools")) for tool in chat.tools[:MAX_MESSAGES]]
    text = render(replace(chat, messages=messages, tools=tools))
    found = set(map(int, _MARKER.findall(text)))
    return {kind for number, kind in enumerate(kinds) if number not in found}


def _marked(message: Message, marker: Callable[[str], str]) -> Message:
    marked = dict(message)
    content = message["content"]
    # Templates of reasoning models cut earlier answers at this tag.
    thought, tag, said = content.rpartition("</think>")
    marked["content"] = marker(_ROLES[message["role"]]) if said.strip() else said
    if tag:
        inside = marker("reasoning") if thought.replace("<think>", "").strip() else ""
        marked["content"] = f"<think>{inside}{tag}{marked['content']}"
    if reasoning_of(message):
        marked |= dict.fromkeys(message.keys() & REASONING_KEYS, marker("reasoning"))
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_renamed(call, marker("tool calls")) for call in calls]
    return marked


def _renamed(tool: Any, name: str) -> Any:
    if not isinstance(tool, dict):
        return name
    if isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}


def _texts(cell: Any) -> Iterator[str]:
    """What a cell says, be it text, a number, messages, or lists of these."""
    if isinstance(cell, list):
        for item in cell:
            yield from _texts(item)
    elif isinstance(cell, dict):
        for key in cell.keys() & {"content", "value", "text"} or cell.keys() - {"role", "from"}:
            if key != "tool_calls":
                yield from _texts(cell[key])
    elif cell is not None:
        yield str(cell)
