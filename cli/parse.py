"""From a command line to the job that it asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from kvcalib.errors import OptionError
from kvcalib.options import ApplyOptions, CalibrateOptions, CompareOptions, Options, VerifyOptions
from kvcalib.version import __version__

from . import flags
from .help import Command, Group

_SUMMARY = (
    "Calibrate fp8 KV-cache scales, and prove that the engine will load them and answer well."
)
_COMMANDS: dict[str, tuple[type[Options], str]] = {
    "calibrate": (
        CalibrateOptions,
        "Measure MODEL's scales, write them into a checkpoint, and verify it.",
    ),
    "verify": (
        VerifyOptions,
        "Say what an engine will do with CHECKPOINT, and measure how well it will answer.",
    ),
    "compare": (
        CompareOptions,
        "Measure what each of vLLM's caches would cost CHECKPOINT, and recommend one.",
    ),
    "apply": (
        ApplyOptions,
        "Copy SOURCE's scales onto MODEL. With one checkpoint as both, repair names and config.",
    ),
}


@dataclass(frozen=True)
class Call:
    """A call of the library function `command`, with the options that were given."""

    command: str
    options: dict[str, Any]
    as_json: bool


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
            raise OptionError(error.format_message(), "See `kvcalib --help`.") from error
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
        cls=Group,
        help=_SUMMARY,
        callback=_root,
        context_settings={"help_option_names": ["--help", "-h"]},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, (options, summary) in _COMMANDS.items():
        command = _command(name)
        # Flags are slow to build. Shell completion, which passes no arguments, needs them all.
        wanted = name in arguments or not arguments
        command.__signature__ = flags.signature(options if wanted else None)  # type: ignore[attr-defined]
        app.command(name, cls=Command, help=summary)(command)
    app.command("recipes", cls=Command)(_recipes)
    return app


def _command(name: str) -> Callable[..., Call]:
    def command(**values: Any) -> Call:
        as_json = values.pop("as_json")
        given = {key: value for key, value in values.items() if value not in (None, [])}
        return Call(name, given, bool(as_json))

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
