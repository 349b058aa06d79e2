"""The command that starts an engine: a value, until it is shown or run."""

import json
import os
import re
import shlex
import string
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby
from typing import Any

# An engine that quotes a value may cut it short, escape it, or change its case and its dashes.
_TELLING_LENGTH = 6
_FOLD = str.maketrans(f"{string.ascii_uppercase}_", f"{string.ascii_lowercase}-")


class Expansion:
    """A word that is shown as something for a shell to expand. The engine gets `text`.

    `secrets` are the parts of the text that must not be shown. This is neither a string nor a
    dataclass, so that no repr, `asdict` or JSON reaches them.
    """

    __slots__ = ("secrets", "shown", "text")

    def __init__(self, text: str, shown: str, secrets: Iterable[str] = ()) -> None:
        self.text, self.shown, self.secrets = text, shown, tuple(secrets)

    def __repr__(self) -> str:
        return self.shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expansion) and (self.text, self.shown) == (other.text, other.shown)

    def __hash__(self) -> int:
        return hash(self.shown)


Word = str | Expansion


@dataclass(frozen=True)
class LineFlag:
    """One flag as it was typed, and its values. `joined` is the form `--flag=value`.

    `meaning` is its full name, where the engine's parser is modelled.
    """

    spelling: Word
    values: tuple[Word, ...] = ()
    joined: bool = False
    meaning: str | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return (self.meaning or str(self.spelling)).replace("_", "-")

    @property
    def spelled(self) -> str:
        """As the engine gets it. Like `texts`, it is to be judged, and never shown."""
        return _text(self.spelling)

    @property
    def texts(self) -> list[str]:
        return [_text(word) for word in self.values]

    @property
    def settings(self) -> Mapping[str, Any] | None:
        """The JSON object that it gives: as its value, or as in vLLM's `--flag.key.inner value`."""
        value: Any = " ".join(self.texts)
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
        for key in reversed(self.spelled.removesuffix("+").split(".")[1:]):
            value = {key: value}
        return value if isinstance(value, dict) else None

    def argv(self) -> list[str]:
        return self._joined([self.spelled, *self.texts])

    def shell(self) -> str:
        return " ".join(self._joined([quote(word) for word in (self.spelling, *self.values)]))

    def _joined(self, words: list[str]) -> list[str]:
        return ["=".join(words[:2]), *words[2:]] if self.joined else words


class HasFlags:
    """Reads `flags` as an engine does: the last of a repeated one wins."""

    flags: tuple[LineFlag, ...]

    def values_of(self, name: str) -> tuple[Word, ...] | None:
        """What follows a flag, or None if it is not given. For a switch, use `is_on`."""
        return {flag.name: flag.values for flag in self.flags}.get(name)

    def texts_of(self, name: str) -> list[str]:
        """What follows a flag, to be judged and never shown."""
        return [_text(word) for word in self.values_of(name) or ()]

    def settings_of(self, name: str) -> dict[str, Any]:
        """The JSON object that a flag gives. Keys given one at a time win over a whole object."""
        keys = [flag for flag in self.flags if flag.name.startswith(f"{name}.")]
        whole = [flag for flag in self.flags if flag.name == name]
        return reduce(_merged, (flag.settings or {} for flag in keys or whole[-1:]), {})

    def is_on(self, name: str) -> bool:
        """Whether a flag is given, and no later one undoes it."""
        opposite = name.replace("--no-", "--") if name.startswith("--no-") else f"--no-{name[2:]}"
        return [flag.name for flag in self.flags if flag.name in (name, opposite)][-1:] == [name]


@dataclass(frozen=True)
class ServeCommand(HasFlags):
    """`program` is all that stands before the model, such as `vllm serve`."""

    program: tuple[str, ...]
    model: str
    flags: tuple[LineFlag, ...] = ()

    def argv(self) -> list[str]:
        """To run it: every value as it was typed, secrets included."""
        return [*self.program, self.model, *self.arguments()]

    def arguments(self) -> list[str]:
        """The end of `argv`, for an engine's parser that is given the model in another way."""
        return [word for flag in self.flags for word in flag.argv()]

    def shell(self) -> str:
        """To show it. A hidden value is a variable, and the shell stops if that is not set."""
        start = map(quote, (*self.program, self.model))
        return " ".join([*start, *(flag.shell() for flag in self.flags)])

    def with_flags(self, flags: Mapping[str, object]) -> "ServeCommand":
        """These go last, in place of any of the same name.

        True stands alone, and a tuple gives several values. What is false or empty is left out.
        """
        given = {flag: value for flag, value in flags.items() if value}
        kept = (flag for flag in self.flags if flag.name not in given)
        added = (LineFlag(flag, _words(value)) for flag, value in given.items())
        return replace(self, flags=(*kept, *added))

    def redact(self, text: str) -> str:
        """An engine's own output, with `***` wherever it quotes a hidden value or part of one."""
        words = (word for flag in self.flags for word in (flag.spelling, *flag.values))
        secrets = {s.translate(_FOLD) for w in words if isinstance(w, Expansion) for s in w.secrets}
        folded, size = text.translate(_FOLD), _TELLING_LENGTH
        pieces = {s[at : at + size] for s in secrets for at in range(len(s) - size + 1)}
        spans = [(at, at + size) for at in range(len(text)) if folded[at : at + size] in pieces]
        for short in (s for s in secrets if 0 < len(s) < size):  # these count as whole words only
            matches = re.finditer(rf"(?<![a-z0-9]){re.escape(short)}(?![a-z0-9])", folded)
            spans += [match.span() for match in matches]
        hidden = {at for span in spans for at in range(*span)}
        runs = groupby(enumerate(text), key=lambda pair: pair[0] in hidden)
        return "".join("***" if hide else "".join(c for _, c in run) for hide, run in runs)


def quote(word: Word) -> str:
    """What cannot be printed is spelled as bytes in $'...', which bash, zsh and ksh read."""
    if isinstance(word, Expansion):
        return word.shown
    return shlex.quote(word) if word.isprintable() else f"$'{''.join(map(_escaped, word))}'"


def _text(word: Word) -> str:
    return word if isinstance(word, str) else word.text


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, Mapping)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "\\'!":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def _words(value: object) -> tuple[Word, ...]:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return tuple(each if isinstance(each, Expansion) else str(each) for each in values)
