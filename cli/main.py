"""The commands, and the exit statuses: 0 passed, 1 failed, 2 no verdict."""

import json
import os
import sys
import traceback
from contextlib import ExitStack, redirect_stdout
from typing import Annotated, Any, NoReturn

import typer

import kvcalib
from kvcalib.commands.recipe import shipped_recipes
from kvcalib.errors import KvcalibError, OptionError
from kvcalib.options import ApplyOptions, CalibrateOptions, Options, VerifyOptions
from kvcalib.progress import launched_rank

from . import flags, process

app = typer.Typer(
    help="Calibrate fp8 KV-cache scales, and prove that the engine will load them and answer well.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvcalib {kvcalib.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def _add_command(name: str, options: type[Options], summary: str) -> None:
    """The command calls the library function of its name, with the flags that were given."""

    def command(**values: Any) -> None:
        as_json = values.pop("as_json")
        given = {key: value for key, value in values.items() if value not in (None, [])}
        runs_model = name != "apply" and not given.get("static")
        with redirect_stdout(sys.stderr), ExitStack() as stack:  # a model's own code may print
            if runs_model and not launched_rank():
                from .progress import progress_display

                given["progress"] = stack.enter_context(progress_display())
            result = getattr(kvcalib, name)(**given)
        _show(result, as_json)
        raise typer.Exit(0 if result.ok else 1)

    command.__signature__ = flags.signature(options)  # type: ignore[attr-defined]
    app.command(name, help=summary)(command)


_add_command(
    "calibrate",
    CalibrateOptions,
    "Measure MODEL's scales, write them into a checkpoint, and verify it.",
)
_add_command(
    "verify",
    VerifyOptions,
    "Say what an engine will do with CHECKPOINT, and measure how well it will answer.",
)
_add_command(
    "apply",
    ApplyOptions,
    "Copy SOURCE's scales onto MODEL. With one checkpoint as both, repair its names and config.",
)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="Print this one.")] = None) -> None:
    """List the shipped recipes, or print one."""
    shipped = shipped_recipes()
    if name is None:
        for known, text in shipped.items():
            print(f"{known:14}{text.splitlines()[0].removeprefix('# ')}")
    elif name in shipped:
        print(shipped[name], end="")
    else:
        raise OptionError(f"There is no recipe {name!r}.", f"Choose from {', '.join(shipped)}.")


def _show(result: kvcalib.Result, as_json: bool) -> None:
    if launched_rank():
        return
    if as_json:
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        from .render import render

        render(result)


def run(arguments: list[str]) -> int:
    """The exit status. Whatever goes wrong gives 2: a pipeline takes 1 for a verdict."""
    try:
        return app(arguments, prog_name="kvcalib", standalone_mode=False) or 0
    except KvcalibError as error:
        if os.environ.get("KVCALIB_DEBUG"):
            traceback.print_exc()
        failure = error
    except Exception as error:
        if hasattr(error, "format_message"):  # typer exports no base class for usage errors
            failure = OptionError(error.format_message(), "See `kvcalib --help`.")
        else:
            traceback.print_exc()
            failure = KvcalibError(f"{type(error).__name__}: {error}", "Please report this bug.")
    if not launched_rank():
        from .render import render_failure

        render_failure(failure.finding)
    if "--json" in arguments:
        _show(kvcalib.Result((failure.finding,)), as_json=True)
    return 2


def main() -> NoReturn:
    process.speed_up(sys.argv[1:])
    sys.exit(run(sys.argv[1:]))
