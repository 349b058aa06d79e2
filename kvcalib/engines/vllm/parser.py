"""`vllm serve`'s argument parser (utils/argparse_utils.py), with one release's flags."""

import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from kvcalib.engines.launch import LineParser
from kvcalib.errors import OptionError
from kvcalib.serve_command import LineFlag, ServeCommand

_COUNTS = {
    "0": ("no value", range(1)),
    "1": ("one value", range(1, 2)),
    "?": ("at most one value", range(2)),
    "+": ("one value or more", range(1, 2**31)),
}
_TYPES = {"int": "a whole number", "float": "a number", "size": "a count", "json": "JSON"}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_UNITS = {unit: 1000**power for power, unit in enumerate("kmgt", 1)}
_UNITS |= {unit: 1024**power for power, unit in enumerate("KMGT", 1)}


@dataclass(frozen=True)
class Flag:
    """`name` is the first long one. Of a switch's opposite, it is that with `--no-`.

    `choices`, and the `keys` of a JSON object, are apart by spaces. An `optional` flag takes None.
    """

    name: str
    count: Literal["0", "1", "?", "+"] = "1"
    type: Literal["text", "json", "float", "size", "int"] = "text"
    optional: bool = False
    choices: str = ""
    keys: str = ""
    bounds: Mapping[str, float] = field(default_factory=dict)

    def wants(self, text: str) -> str | None:
        """What it takes, if not this."""
        if self.optional and text in ("", "None"):
            return None
        try:
            value = _READERS[self.type](text)
        except (ValueError, RecursionError):
            return _TYPES[self.type]
        if self.choices and str(value) not in self.choices.split():
            return f"one of {', '.join(self.choices.split())}"
        if self.type == "json" and not isinstance(value, dict if self.keys else dict | list):
            return "a JSON object"
        if self.keys and not value.keys() <= set(self.keys.split()):
            return "no such key"
        if self.type in ("int", "float", "size"):
            for test, bound in self.bounds.items():
                if not getattr(operator, test)(value, bound):
                    return f"{_BOUNDS[test]} {bound:,}"
        return None


class Parser(LineParser):
    """Its table comes from survey/flags.py."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.tool_parsers: list[str] = table["tool_parsers"].split()
        self.reasoning_parsers: list[str] = table["reasoning_parsers"].split()
        self._flags: dict[str, Flag] = {}
        for names, entry in table["flags"].items():
            name, own = names.split()[0], {key: entry[key] for key in entry if key != "off"}
            self._flags |= dict.fromkeys(names.split(), Flag(name, **own))
            opposite = Flag(f"--no-{name[2:]}", "0")
            self._flags |= dict.fromkeys(entry.get("off", "").split(), opposite)

    def expanded(self, words: Sequence[str]) -> list[str]:
        """A --config file's flags go first, so the line's own win. vLLM ignores `--config=FILE`."""
        if "--config" not in words:
            return list(words)
        at = words.index("--config")
        if words.count("--config") > 1 or at + 1 == len(words):
            raise OptionError("vLLM takes one --config, with one file.", "Correct the launch line.")
        return [*self._words_of(_settings_in(words[at + 1])), *words[:at], *words[at + 2 :]]

    def meaning(self, spelling: str) -> str | None:
        matches = self._matches(spelling)
        return matches[0].name + "".join(spelling.partition(".")[1:]) if len(matches) == 1 else None

    def fault(self, given: LineFlag) -> str | None:
        """Why the parser, or the config that gets the value, would stop at this flag."""
        spelling, texts = given.spelled, given.texts
        if re.match(r"-O|-[qnr][^.]", spelling) and not self._matches(spelling):
            return None  # a letter and its value in one word, as in -O3
        matches = self._matches(spelling)
        if len(matches) != 1:
            return self._unknown(given, matches)
        flag, is_dotted = matches[0], "." in spelling
        wanted, counts = _COUNTS["1" if is_dotted and flag.count != "0" else flag.count]
        if len(texts) not in counts or (given.joined and len(texts) > 1):
            return (
                f"{given.spelling} takes {'one value after =' if len(texts) in counts else wanted}"
            )
        texts = [json.dumps(given.settings)] if is_dotted else texts
        lack = next(filter(None, map(flag.wants, texts)), None)
        return lack and f"{flag.name} takes {lack}, and the line has `{given.shell():.200}`"

    def _matches(self, spelling: str) -> list[Flag]:
        """Any start of a name will do, if no other name has it."""
        name = spelling.partition(".")[0]
        name = name.replace("_", "-") if name.startswith("--") else name
        if name in self._flags:
            return [self._flags[name]]
        return [flag for other, flag in self._flags.items() if other.startswith(name)]

    def _unknown(self, given: LineFlag, matches: Sequence[Flag]) -> str:
        if matches:
            return f"{given.spelling} starts the names of several flags"
        close = get_close_matches(given.name, self._flags, 1, cutoff=0.85)
        return f"it has no flag {given.spelling}" + "".join(f"; it has {name}" for name in close)

    def _words_of(self, settings: Mapping[str, Any]) -> Iterator[str]:
        for key, value in settings.items():
            if key == "model":  # the one on the command line wins
                continue
            if value is True:
                yield f"--{key}"
            elif value is False:
                yield from [f"--no-{key}"] if f"--no-{key}" in self._flags else []
            elif isinstance(value, list):
                yield from [f"--{key}", *map(str, value)] if value else []
            else:
                yield f"--{key}"
                yield json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def number_of(command: ServeCommand, name: str) -> int:
    """0 if the flag is not given, or holds no number."""
    try:
        return _size(" ".join(command.texts_of(name)))
    except ValueError:
        return 0


def _size(text: str) -> int:
    """A whole number, or one with a unit. Only a decimal unit takes a fraction, as in 25.6k."""
    if text.strip().lower() == "auto":
        return -1
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip()):
        return (
            int(float(match[1]) * _UNITS[match[2]])
            if match[1]
            else int(match[3]) * _UNITS[match[4]]
        )
    return int(text)


def _json(text: str) -> Any:
    """vLLM's configs also take bare numbers with a unit."""
    return json.loads(re.sub(r"(?<=[:\[, ])(\d+(?:\.\d+)?)[kKmMgGtT](?=\s*[,\]}])", r"\1", text))


_READERS: Mapping[str, Any] = {
    "text": str,
    "json": _json,
    "float": float,
    "size": _size,
    "int": int,
}


def _settings_in(file: str) -> Mapping[str, Any]:
    """No error quotes the file, which may hold a key."""
    import yaml

    fix = "Name a YAML file of vLLM's flags, without their dashes."
    if not file.endswith((".yaml", ".yml")):
        raise OptionError("vLLM takes only a .yaml or .yml file after --config.", fix)
    try:
        settings = yaml.safe_load(Path(file).read_bytes())
    except OSError as error:
        raise OptionError(f"Cannot read the file after --config: {error.strerror}.", fix) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise OptionError(f"The file after --config is not valid YAML{where}.", fix) from None
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise OptionError("The file after --config does not map flags to values.", fix)
    return settings
