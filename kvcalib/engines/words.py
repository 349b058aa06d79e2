"""A launch line's words, grouped into flags and spelled again without their secrets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcalib.errors import OptionError

from .command import quote
from .dialects import Dialect

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|\Z)")
_SECRET = r"(?:api)?keys?|token|secrets?|passw(?:or)?d|passphrase|authorization"
# The second half matches the abbreviations of --api-key, --admin-api-key and --hf-token.
_SECRET_FLAG = re.compile(
    rf"[-.](?:{_SECRET})(?:-\w)?\+?\Z|\A--(?:api|hf-t|admin)[a-z-]{{0,7}}\Z", re.IGNORECASE
)
# A secret inside a value: a JSON key, a NAME=VALUE pair, or a URL's user and password.
_HOLDS_SECRET = re.compile(rf"(?<![a-z])(?:{_SECRET})[\"']?\s*[:=]|://[^/\s]*@", re.IGNORECASE)


@dataclass(frozen=True)
class LineFlag:
    """One flag as it was typed, and its values. `joined` is the form `--flag=value`."""

    spelling: str
    values: tuple[str, ...] = ()
    joined: bool = False

    @property
    def name(self) -> str:
        return self.spelling.replace("_", "-")

    @property
    def is_secret(self) -> bool:
        return bool(_SECRET_FLAG.search(self.name))

    @property
    def has_secret(self) -> bool:
        return self.is_secret or any(map(_HOLDS_SECRET.search, self.values))

    @property
    def text(self) -> str:
        """For a shell. A secret becomes a variable, and the shell stops if that is not set."""
        values = list(map(quote, self.values))
        if values and self.has_secret:
            variable = re.sub(r"[^A-Z0-9]", "_", self.name.lstrip("-").upper())
            numbers = ["", *(f"_{n}" for n in range(2, len(values) + 1))]
            values = [f'"${{{variable}{number}:?}}"' for number in numbers]
        gap = "=" if self.joined else " "
        return f"{self.spelling}{gap}{' '.join(values)}" if values else self.spelling


def flags_in(words: Sequence[str], dialect: Dialect) -> list[LineFlag]:
    """A flag takes every word up to the next flag. No message quotes a value."""
    flags: list[LineFlag] = []
    for word in words:
        flag = _flag(word)
        if flag and not (flags and _is_secret_of(flags[-1], flag, dialect)):
            flags.append(flag)
        elif flags and word != "--":
            flags[-1] = replace(flags[-1], values=(*flags[-1].values, word))
        else:
            raise OptionError(
                "There is a word after the checkpoint that is neither a flag nor a flag's value.",
                "After one `--`, give only the engine's flags, without its command or the model.",
            )
    return flags


def _flag(word: str) -> LineFlag | None:
    if not _FLAG.match(word):
        return None
    spelling, equals, value = word.partition("=")
    return LineFlag(spelling, (value,) if equals else (), joined=bool(equals))


def _is_secret_of(last: LineFlag, flag: LineFlag, dialect: Dialect) -> bool:
    """A random key may start with a dash."""
    is_flag = flag.name.startswith("--") or flag.name in dialect.settings
    return last.is_secret and not last.values and not is_flag and not dialect.passes(flag.name)
