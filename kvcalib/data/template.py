"""A conversation as the text that an engine would see."""

from typing import Any

from kvcalib.errors import DataError

from .messages import Chat

# Templates that print today's date would give other tokens every day.
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%Y', '2025') | replace('%m', '01') "
    "| replace('%d', '01') | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)


def render(where: str, chat: Chat, tokenizer: Any) -> str:
    """Templates take content either as a string or as parts, and some skip the other silently."""
    fix = 'Give the conversation as "text", or correct its roles and contents.'
    asked = [m["content"].strip() for m in chat.messages if m["role"] == "user"]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat.messages]
    tools = chat.tools or None
    for messages in (chat.messages, parts):
        try:
            template = tokenizer.get_chat_template(tools=tools)
            if "strftime_now" in template:
                template = _FIXED_DATE + template
            text: str = tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"{where}: the chat template refuses it: {error}.", fix) from error
        if all(said in text for said in asked):
            return text
    raise DataError(f"{where}: the chat template leaves out what the user says.", fix)


def transcript(chat: Chat) -> str:
    """For a model without a template."""
    return "\n\n".join(
        m["content"] if chat.is_pair else f"{m['role'].title()}: {m['content']}"
        for m in chat.messages
    )
