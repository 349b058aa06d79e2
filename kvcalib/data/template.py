"""A conversation as the text that an engine would see."""

from collections.abc import Iterator
from typing import Any

from kvcalib.errors import DataError

from .messages import Chat, Message

# Templates that print today's date would give other tokens every day.
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%Y', '2025') | replace('%m', '01') "
    "| replace('%d', '01') | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)


def render(where: str, chat: Chat, tokenizer: Any, template: str | None = None) -> str:
    """With the tokenizer's own template, unless another is given."""
    fix = 'Give the conversation as "text", or correct its roles and contents.'
    tools = chat.tools or None
    for messages in _content_forms(chat.messages):
        try:
            source = tokenizer.get_chat_template(template, tools=tools)
            if "strftime_now" in source:
                source = _FIXED_DATE + source
            text: str = tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"{where}: the chat template refuses it: {error}.", fix) from error
        if _has_every_prompt(text, chat):
            return text
    raise DataError(f"{where}: the chat template leaves out what the user says.", fix)


def _content_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Templates take content either as a string or as parts, and some skip the other silently."""
    yield messages
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def _has_every_prompt(text: str, chat: Chat) -> bool:
    """Each search starts at the last match, or a long chat would take quadratic time."""
    position = 0
    for said in (m["content"].strip() for m in chat.messages if m["role"] == "user"):
        found = text.find(said, position)
        position = found if found >= 0 else text.find(said)
        if position < 0:
            return False
    return True


def transcript(chat: Chat) -> str:
    """For a model without a template."""
    return "\n\n".join(
        m["content"] if chat.is_pair else f"{m['role'].title()}: {m['content']}"
        for m in chat.messages
    )
