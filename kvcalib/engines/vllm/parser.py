"""What `vllm serve`'s parser adds to argparse (utils/argparse_utils.py)."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.launch import AUTO_LENGTH, CORRECT_LINE
from kvcalib.engines.parser import Flag, Parser, size_of
from kvcalib.errors import OptionError
from kvcalib.serve_command import LineFlag, ServeCommand


class VllmParser(Parser):
    """It takes `_` for `-`, a JSON object a key at a time, and flags from a file."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        super().__init__(table["flags"])
        self.readers |= {"json": _json, "size": _size}
        self.tool_parsers: list[str] = table["tool_parsers"].split()
        self.reasoning_parsers: list[str] = table["reasoning_parsers"].split()

    def expanded(self, words: Sequence[str]) -> list[str]:
        """A --config file's flags go first, so the line's own win. vLLM ignores `--config=FILE`."""
        if "--config" not in words:
            return list(words)
        at = words.index("--config")
        if words.count("--config") > 1 or at + 1 == len(words):
            raise OptionError("vLLM takes one --config, with one file.", CORRECT_LINE)
        return [*self._words_of(_settings_in(words[at + 1])), *words[:at], *words[at + 2 :]]

    def meaning(self, spelling: str) -> str | None:
        name = super().meaning(spelling)
        return name and name + "".join(spelling.partition(".")[1:])

    def matches(self, spelling: str) -> list[Flag]:
        name = spelling.partition(".")[0]
        return super().matches(name.replace("_", "-") if name.startswith("--") else name)

    def fault(self, given: LineFlag) -> str | None:
        has_its_value = re.match(r"-O|-[qnr][^.]", given.spelled)  # as in -O3
        return None if has_its_value else super().fault(given)

    def value_fault(self, flag: Flag, given: LineFlag, texts: Sequence[str]) -> str | None:
        is_one_key = "." in given.spelled and len(texts) == 1
        return super().value_fault(
            flag, given, [json.dumps(given.settings)] if is_one_key else texts
        )

    def _words_of(self, settings: Mapping[str, Any]) -> Iterator[str]:
        for key, value in settings.items():
            if key == "model":  # the one on the command line wins
                continue
            if value is True:
                yield f"--{key}"
            elif value is False:
                yield from [f"--no-{key}"] if f"--no-{key}" in self.flags else []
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
    return AUTO_LENGTH if text.lower() == "auto" else size_of(text, DIALECTS["vllm"].units)


def _json(text: str) -> Any:
    """vLLM's configs also take bare numbers with a unit."""
    return json.loads(re.sub(r"(?<=[:\[, ])(\d+(?:\.\d+)?)[kKmMgGtT](?=\s*[,\]}])", r"\1", text))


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
