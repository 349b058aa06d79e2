"""An engine's argparse parser, from the table of flags that survey/flags.py writes."""

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal

from kvcalib.serve_command import LineFlag

_COUNTS = {
    "0": ("no value", range(1)),
    "1": ("one value", range(1, 2)),
    "?": ("at most one value", range(2)),
    "+": ("one value or more", range(1, 2**31)),
    "*": ("any values", range(2**31)),
}
_TYPES = {"int": "a whole number", "float": "a number", "size": "a count", "json": "JSON"}
# The parser takes any text for these, and the config then stops on what is not JSON.
_READ_AS_JSON = ("--hf-overrides", "--json-model-override-args")
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}


@dataclass(frozen=True)
class Flag:
    """`name` is the first long one. Of a switch's opposite, it is that with `--no-`.

    `choices`, and the `keys` of a JSON object, are apart by spaces. An `optional` flag takes None.
    """

    name: str
    count: Literal["0", "1", "?", "+", "*"] = "1"
    type: Literal["text", "json", "float", "size", "int"] = "text"
    optional: bool = False
    removed: bool = False
    choices: str = ""
    keys: str = ""
    bounds: Mapping[str, float] = field(default_factory=dict)

    def wants(self, value: Any) -> str | None:
        """What it takes, if not this value of its type."""
        if self.choices and str(value) not in self.choices.split():
            return f"one of {', '.join(self.choices.split())}"
        if self.type == "json" and not isinstance(value, dict if self.keys else dict | list):
            return "a JSON object"
        if self.keys and not _has_only(value, self.keys.split()):
            return "no such key"
        for test, bound in self.bounds.items():
            if isinstance(value, int | float) and not getattr(operator, test)(value, bound):
                return f"{_BOUNDS[test]} {bound:,}"
        return None


class Parser:
    """With no flags, it stands for one that is not modelled."""

    def __init__(
        self, flags: Mapping[str, Any] | None = None, units: Mapping[str, int] | None = None
    ) -> None:
        self.flags: dict[str, Flag] = {}
        for names, entry in (flags or {}).items():
            name, own = names.split()[0], {key: entry[key] for key in entry if key != "off"}
            own |= {"type": "json"} if name in _READ_AS_JSON else {}
            self.flags |= dict.fromkeys(names.split(), Flag(name, **own))
            opposite = Flag(f"--no-{name[2:]}", "0")
            self.flags |= dict.fromkeys(entry.get("off", "").split(), opposite)
        self.readers: dict[str, Callable[[str], Any]] = {"text": str, "float": float, "int": int}
        self.readers |= {"json": json.loads, "size": partial(size_of, units=units or {})}

    def expanded(self, words: Sequence[str]) -> list[str]:
        """With the flags that they take from a file."""
        return list(words)

    def meaning(self, spelling: str) -> str | None:
        """The full name of the flag that is spelled so, if there is one."""
        matches = self.matches(spelling)
        return matches[0].name if len(matches) == 1 else None

    def matches(self, spelling: str) -> list[Flag]:
        """Any start of a name will do, if no other name has it."""
        if spelling in self.flags:
            return [self.flags[spelling]]
        return [flag for name, flag in self.flags.items() if name.startswith(spelling)]

    def fault(self, given: LineFlag) -> str | None:
        """Why the parser, or the config that gets the value, would stop at this flag."""
        match self.matches(given.spelled):
            case [flag] if flag.removed:
                return f"{flag.name} was removed"
            case [flag]:
                return self.value_fault(flag, given, given.texts)
            case []:
                close = get_close_matches(given.name, self.flags, 1, cutoff=0.85)
                return "; it has ".join([f"it has no flag {given.spelling}", *close])
        return f"{given.spelling} starts the names of several flags"

    def value_fault(self, flag: Flag, given: LineFlag, texts: Sequence[str]) -> str | None:
        wanted, counts = _COUNTS[flag.count]
        if len(texts) not in counts:
            return f"{given.spelling} takes {wanted}"
        if given.joined and len(texts) > 1:
            return f"{given.spelling} takes one value after ="
        for text in (text for text in texts if not (flag.optional and text in ("", "None"))):
            try:
                lack = flag.wants(self.readers[flag.type](text))
            except (ValueError, RecursionError):
                lack = _TYPES[flag.type]
            if lack:
                return f"{flag.name} takes {lack}, and the line has `{given.shell():.200}`"
        return None


def _has_only(settings: Mapping[str, Any], keys: Sequence[str]) -> bool:
    """An inner object's keys are listed as `outer.inner`, or not at all."""
    listed = {key.partition(".")[0] for key in keys if "." in key}
    objects = (outer for outer in listed if isinstance(settings.get(outer), dict))
    inner = (f"{outer}.{key}" for outer in objects for key in settings[outer])
    return {*settings, *inner}.issubset(keys)


def size_of(text: str, units: Mapping[str, int]) -> int:
    """A whole number, or one with a unit. Only a decimal unit takes a fraction, as in 25.6k."""
    match = re.fullmatch(r"(-?[0-9]{1,18})(?:\.([0-9]{1,6}))?([A-Za-z]*)", text.strip())
    unit = match and {"": 1, **units}.get(match[3])
    if not match or not unit or (match[2] and unit % 1000):
        raise ValueError("not a count")
    fraction = match[2] or ""
    return int(int(match[1] + fraction) * unit // 10 ** len(fraction))
