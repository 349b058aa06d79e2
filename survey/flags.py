"""Tabulate a server's flags, from its own parser. It runs in the engine's environment.

    DIR/bin/python -m survey.flags vllm|sglang

It prints a JSON object, in the form that kvcalib/engines/parser.py reads.
"""

import argparse
import dataclasses
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, get_args

from . import selector
from .loader import ORACLES

# The first word that a flag's type takes tells the type.
_PROBES = {"text": "word", "json": "{}", "float": "1.5", "size": "1k", "int": "1"}
_BOUNDS = ("gt", "ge", "lt", "le")


def cli_args() -> ModuleType:
    """The module of the server's flags, which has moved between releases."""
    package = "common" if find_spec("vllm.entrypoints.common") else "openai"
    return import_module(f"vllm.entrypoints.{package}.cli_args")


def read(convert: Callable[[str], Any], word: str) -> Any:
    """The value, or the error."""
    try:
        return convert(word)
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        return error


def of_switch(parser: argparse.ArgumentParser, action: argparse.Action, names: list[str]) -> dict:
    def is_on(name: str) -> bool:
        action(parser, parsed := argparse.Namespace(), None, name)
        return bool(getattr(parsed, action.dest))

    on, off = ([name for name in names if is_on(name) == wanted] for wanted in (True, False))
    return {" ".join(on): {"count": "0"} | ({"off": " ".join(off)} if off else {})}


def settings_in(field: dataclasses.Field) -> tuple[dataclasses.Field, ...]:
    config = next(filter(dataclasses.is_dataclass, (field.type, *get_args(field.type))), None)
    return dataclasses.fields(config) if config else ()


def of_value(action: argparse.Action, fields: list[dataclasses.Field]) -> dict[str, Any]:
    """`fields` are those of vLLM's config classes that have the flag's name."""
    convert = action.type or str
    taken = (
        kind for kind, word in _PROBES.items() if not isinstance(read(convert, word), Exception)
    )
    entry = {"count": action.nargs, "type": next(taken, "json")}
    entry["optional"] = read(convert, "None") is None
    respells = read(convert, "A-b") in ("a_b", "a-b")
    if action.choices and not respells:
        entry["choices"] = " ".join(str(each) for each in action.choices if each is not None)
    if len(fields) == 1:
        if entry["type"] == "json":
            outer = settings_in(fields[0])
            inner = (f"{field.name}.{own.name}" for field in outer for own in settings_in(field))
            passes = (key for key in inner if key.startswith("pass_config."))
            entry["keys"] = " ".join([*(field.name for field in outer), *passes])
        limits = getattr(fields[0].default, "metadata", ())
        entry["bounds"] = {
            name: getattr(each, name) for each in limits for name in _BOUNDS if hasattr(each, name)
        }
    return {key: value for key, value in entry.items() if value}


def flags_of(
    parser: argparse.ArgumentParser, fields: Mapping[str, list[dataclasses.Field]]
) -> dict[str, Any]:
    names, flags = defaultdict(list), {}
    for name, action in parser._option_string_actions.items():
        names[action].append(name)
    for action, own in names.items():
        if action.nargs != 0:
            flags[" ".join(own)] = of_value(action, fields.get(action.dest, []))
        elif "--help" not in own:
            flags |= of_switch(parser, action, own)
    return dict(sorted(flags.items()))


def of_vllm() -> dict[str, Any]:
    selector.pretend("h100")
    from vllm import config
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    fields = defaultdict(list)
    for name in (
        "Vllm",
        "Model",
        "Cache",
        "Parallel",
        "Scheduler",
        "Load",
        "LoRA",
        "Observability",
        "UVAOffload",
    ):
        for field in dataclasses.fields(getattr(config, f"{name}Config")):
            fields[field.name].append(field)
    return {
        "flags": flags_of(cli_args().make_arg_parser(FlexibleArgumentParser()), fields),
        "tool_parsers": " ".join(sorted(ToolParserManager.list_registered())),
        "reasoning_parsers": " ".join(sorted(ReasoningParserManager.list_registered())),
    }


def of_sglang() -> dict[str, Any]:
    sys.path.append(str(ORACLES / "sglang"))
    import_module("stand_ins").install()
    from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return flags_of(parser, {}) | {name: {"removed": True} for name in REMOVED_FLAGS}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    table = {"vllm": of_vllm, "sglang": of_sglang}[sys.argv[1]]()
    print(json.dumps(table), file=answers, flush=True)


if __name__ == "__main__":
    main()
