"""Which of a row's columns are read."""

from collections.abc import Mapping
from functools import lru_cache

from kvcalib.errors import DataError

WHOLE = ("input_ids", "messages", "conversations", "conversation", "text")
PROMPTS = ("prompt", "instruction", "question", "input")
CONTEXTS = ("input", "context")
RESPONSES = ("response", "completion", "output", "answer")
SYSTEMS = ("system", "system_prompt")
CHOSEN = "--text-column"
_BESIDE = ("attention_mask", "tools", *SYSTEMS)
FIX = (
    "Name the column to read with --text-column, or use text, messages, conversations, input_ids, "
    "or prompt and response."
)


def find_columns(where: str, names: tuple[str, ...], text_column: str | None) -> Mapping[str, str]:
    """The stored name of each column that has a meaning, by that meaning."""
    if not readable(where, names, text_column):
        raise DataError(
            f"{where} has no {text_column or 'known'} column, only {', '.join(names):.300}.", FIX
        )
    return {meaning: found[0] for meaning, found in _matches(names, text_column).items()}


def wanted_columns(where: str, names: tuple[str, ...], text_column: str | None) -> list[str]:
    return list(dict.fromkeys(find_columns(where, names, text_column).values()))


def readable(where: str, names: tuple[str, ...], text_column: str | None) -> bool:
    matches = _matches(names, text_column)
    for found in matches.values():
        if len(found) > 1:
            raise DataError(
                f"{where} has the same column twice: {' and '.join(map(repr, found))}.",
                "Rename one of them.",
            )
    have = matches.keys()
    return bool(have & {CHOSEN, *WHOLE} or (have & PROMPTS and have & RESPONSES))


@lru_cache(maxsize=64)
def _matches(names: tuple[str, ...], text_column: str | None) -> Mapping[str, list[str]]:
    """Case and surrounding spaces do not count, unless --text-column matches exactly."""
    meanings = _BESIDE if text_column else (*WHOLE, *PROMPTS, *CONTEXTS, *RESPONSES, *_BESIDE)

    def like(wanted: str) -> list[str]:
        return [name for name in names if name.strip().lower() == wanted.strip().lower()]

    matches = {meaning: like(meaning) for meaning in meanings}
    if text_column:
        matches[CHOSEN] = [name for name in names if name == text_column] or like(text_column)
    return {meaning: found for meaning, found in matches.items() if found}
