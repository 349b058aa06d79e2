"""From a command line to the job that it asks for. Its flags come from the models in options.py."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kvcalib.errors import OptionError
from kvcalib.options import (
    ApplyOptions,
    Argument,
    CalibrateOptions,
    CompareOptions,
    Flag,
    Options,
    VerifyOptions,
    marker,
)
from kvcalib.version import __version__

_SUMMARY = (
    "Calibrate fp8 KV-cache scales, and check that the engine will load them and answer well."
)
_STATUSES = (
    "Exit status: 0 PASSED or NOT MEASURED, 1 FAILED, 3 UNCONFIRMED, 2 the job could not be done, "
    "130 interrupted."
)
# Each command's options, its summary, and examples.
_COMMANDS: dict[str, tuple[type[Options], str, list[str]]] = {
    "calibrate": (
        CalibrateOptions,
        "Measure MODEL's scales, write them into a checkpoint, and verify it.",
        ["MODEL -o out", "MODEL -o out --fit --data chats.jsonl"],
    ),
    "verify": (
        VerifyOptions,
        "Say what an engine will do with CHECKPOINT, and measure how well it will answer.",
        ["out -- --max-model-len 8192 -tp 2", "out --static", "out --server http://localhost:8000"],
    ),
    "compare": (
        CompareOptions,
        "Measure what each of vLLM's caches would cost CHECKPOINT, and recommend one.",
        ["out", "out --run --cache fp8 --cache int8_per_token_head"],
    ),
    "apply": (
        ApplyOptions,
        "Copy SOURCE's scales onto MODEL. With one checkpoint as both, repair names and config.",
        ["calibrated quantised -o out", "out out --in-place"],
    ),
}
_PANELS = ("Output", "Data", "Scales", "Engine", "Verdict", "Running")
# How a result is shown, which is no option of the library's.
_SHOWING = {
    "as_json": Flag("Output", "Print one JSON object on stdout.", names=("--json",)),
    "verbose": Flag("Output", "Also print the tables of layers, positions and kinds of text."),
}


@dataclass(frozen=True)
class Call:
    """A call of the library function `command`, with the options that were given."""

    command: str
    options: dict[str, Any]
    as_json: bool
    verbose: bool


def own_arguments(arguments: list[str]) -> list[str]:
    """Those before `--`. A flag after it is the engine's."""
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def parse(arguments: list[str]) -> Call | None:
    """None if the request has been answered already, as --help and `recipes` are."""
    try:
        outcome = _app(arguments)(arguments, prog_name="kvcalib", standalone_mode=False)
    except SystemExit as exit:  # how shell completion ends
        outcome = exit.code
    except Exception as error:
        if hasattr(error, "format_message"):  # typer exports no base class for usage errors
            # Words that are left over may be a launch line's, and hold a key.
            message = re.sub(r"(?s)(extra argument\S*) \(.*", r"\1.", error.format_message())
            raise OptionError(message, "See `kvcalib --help`.") from None
        raise
    if isinstance(outcome, Call):
        takes_line = "engine_args" in _COMMANDS[outcome.command][0].model_fields
        if takes_line and arguments[-1] == "--":  # a launch with no flags at all
            outcome.options.setdefault("engine_args", [])
        return outcome
    if outcome == 130:  # typer's answer to Ctrl-C
        raise KeyboardInterrupt
    if outcome:
        raise OptionError("Shell completion failed.", "Use bash, zsh, fish or PowerShell.")
    return None


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        help=_SUMMARY,
        epilog=_epilog(f"{name} {examples[0]}" for name, (*_, examples) in _COMMANDS.items()),
        callback=_root,
        context_settings={"help_option_names": ["--help", "-h"]},
        pretty_exceptions_enable=False,
    )
    for name, (options, summary, examples) in _COMMANDS.items():
        command = _command(name)
        # Flags are slow to build. Shell completion, which passes no arguments, needs them all.
        wanted = name in arguments or not arguments
        command.__signature__ = _signature(options if wanted else None)  # type: ignore[attr-defined]
        epilog = _epilog(f"{name} {example}" for example in examples)
        app.command(name, help=summary, epilog=epilog)(command)
    app.command("recipes")(_recipes)
    return app


def _epilog(examples: Iterable[str]) -> str:
    return "\n\n".join(["Examples:", *(f"kvcalib {example}" for example in examples), _STATUSES])


def _command(name: str) -> Callable[..., Call]:
    def command(**values: Any) -> Call:
        showing = {name: bool(values.pop(name)) for name in _SHOWING}
        given = {key: value for key, value in values.items() if value not in (None, [])}
        return Call(name, given, **showing)

    return command


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvcalib {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def _recipes(name: Annotated[str | None, typer.Argument(help="Print this one.")] = None) -> None:
    """List the shipped recipes, or print one."""
    from kvcalib.commands.recipe import shipped_recipes

    shipped = shipped_recipes()
    if name is None:
        for known, text in shipped.items():
            print(f"{known:14}{text.splitlines()[0].removeprefix('# ')}")
    elif name in shipped:
        print(shipped[name], end="")
    else:
        raise OptionError(f"There is no recipe {name!r}.", f"Choose from {', '.join(shipped)}.")


def _signature(options: type[Options] | None) -> inspect.Signature:
    """What typer reads. A flag that is not given is None, so that a recipe can fill it."""
    return inspect.Signature([*_arguments(options), *_flags(options)] if options else [])


def _arguments(options: type[Options]) -> Iterator[inspect.Parameter]:
    for name, field in options.public().items():
        if (argument := marker(field, Argument)) is None:
            continue
        shown = name.upper() if field.is_required() else f"-- {name.upper()}"
        place = typer.Argument(help=argument.help, metavar=shown)
        kind = inspect.Parameter.KEYWORD_ONLY
        if field.is_required():
            yield inspect.Parameter(name, kind, annotation=Annotated[str, place])
        else:  # it takes the remaining words
            rest = Annotated[list[str] | None, place]
            yield inspect.Parameter(name, kind, default=None, annotation=rest)


def _flags(options: type[Options]) -> Iterator[inspect.Parameter]:
    showing = {n: FieldInfo.from_annotation(Annotated[bool, f]) for n, f in _SHOWING.items()}  # type: ignore[arg-type]
    fields = options.public() | showing
    flags = {name: flag for name, field in fields.items() if (flag := marker(field, Flag))}
    for name, flag in sorted(flags.items(), key=lambda item: _PANELS.index(item[1].panel)):
        kind = _parsed_as(fields[name].annotation)
        option = typer.Option(
            *(flag.names or [f"--{name.replace('_', '-')}"]),
            help=flag.help + _default(fields[name].default),
            metavar=flag.metavar or " ",  # typer would show a switch as <bool>
            rich_help_panel=flag.panel,
            show_default=False,
        )
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def _parsed_as(annotation: Any) -> Any:
    """A number, a switch, text, or a list of one of these. The model checks the rest."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return list[_parsed_as(inner[0])]  # type: ignore[misc]
    if origin in (Annotated, Union, UnionType):
        return _parsed_as(inner[0])
    return annotation if annotation in (bool, int, float) else str


def _default(value: object) -> str:
    value = ", ".join(value) if isinstance(value, tuple) else value
    shown = type(value) in (int, float, str) and value != ""
    return f" Default: {value}." if shown else ""
