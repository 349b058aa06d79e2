"""The commands, and the exit statuses: 0 passed, 1 an error finding, 2 no verdict."""

import atexit
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import Annotated, Any, NoReturn

import typer

import kvcalib
from kvcalib.commands.recipe import shipped_recipes
from kvcalib.errors import KvcalibError, OptionError
from kvcalib.options import HELD_OUT_SAMPLES
from kvcalib.runtime.ranks import launched_rank

from . import flags

# transformers imports these wherever they are installed, which takes seconds. This process is
# ours alone, so it can make them look absent.
_UNUSED_BY_TEXT_MODELS = ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision")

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


@app.command()
def calibrate(
    context: typer.Context,
    model: flags.Checkpoint,
    output: flags.Output = None,
    in_place: flags.InPlace = False,
    force: flags.Force = False,
    copy: flags.Copy = False,
    dry_run: flags.DryRun = False,
    report: flags.Report = None,
    as_json: flags.Json = False,
    data: flags.Data = None,
    text_column: flags.TextColumn = None,
    samples: flags.Samples = None,
    max_length: flags.MaxLength = None,
    seed: flags.Seed = None,
    recipe: flags.Recipe = None,
    method: flags.Method = None,
    headroom: flags.Headroom = None,
    granularity: flags.Granularity = None,
    align: flags.Align = None,
    engine: flags.Engine = None,
    no_verify: flags.NoVerify = False,
    device: flags.Device = "auto",
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Measure MODEL's scales, write them into a checkpoint, and verify it."""
    _run(kvcalib.calibrate, context, reports_progress=True)


@app.command()
def verify(
    context: typer.Context,
    checkpoint: flags.Checkpoint,
    engine: flags.Engine = None,
    kv_cache_dtype: flags.KvCacheDtype = None,
    backend: flags.Backend = None,
    tp: flags.Tp = 1,
    skip_layer: flags.SkipLayer = None,
    server: flags.Server = None,
    served_model: flags.ServedModel = None,
    data: flags.Data = None,
    text_column: flags.TextColumn = None,
    samples: flags.HeldOutSamples = HELD_OUT_SAMPLES,
    max_length: flags.MaxLength = None,
    seed: flags.Seed = None,
    static: flags.Static = False,
    max_kl: flags.MaxKl = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    strict: flags.Strict = False,
    report: flags.Report = None,
    as_json: flags.Json = False,
) -> None:
    """Say what an engine will do with CHECKPOINT, and measure how well it will answer."""
    _run(kvcalib.verify, context, reports_progress=not static)


@app.command()
def apply(
    context: typer.Context,
    source: flags.ScaleSource,
    model: flags.Checkpoint,
    output: flags.Output = None,
    in_place: flags.InPlace = False,
    force: flags.Force = False,
    copy: flags.Copy = False,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
) -> None:
    """Copy SOURCE's scales onto MODEL. With one checkpoint as both, repair its names and config."""
    _run(kvcalib.apply, context, reports_progress=False)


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


def _run(
    job: Callable[..., kvcalib.Result], context: typer.Context, reports_progress: bool
) -> None:
    """A command's parameters are its job's, by name. One that was not given keeps its default."""
    options: dict[str, Any] = {k: v for k, v in context.params.items() if v not in (None, (), [])}
    as_json = options.pop("as_json")
    if not options.get("trust_remote_code"):
        for name in _UNUSED_BY_TEXT_MODELS:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # a model's own code may print
        if reports_progress and not launched_rank():
            from .progress import progress_display

            options["progress"] = stack.enter_context(progress_display())
        result = job(**options)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


def _show(result: kvcalib.Result, as_json: bool) -> None:
    if launched_rank():
        return
    if as_json:
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        from .render import render

        render(result)


def _give_up(error: KvcalibError) -> NoReturn:
    from .render import render_failure

    if not launched_rank():
        render_failure(error.finding)
    if "--json" in sys.argv[1:]:
        _show(kvcalib.Result((error.finding,)), as_json=True)
    sys.exit(2)


def main() -> NoReturn:
    atexit.register(gc.freeze)  # spares the interpreter a last second of scanning torch's objects
    try:
        sys.exit(app(prog_name="kvcalib", standalone_mode=False))
    except KvcalibError as error:
        if os.environ.get("KVCALIB_DEBUG"):
            traceback.print_exc()
        _give_up(error)
    except Exception as error:
        if hasattr(error, "format_message"):  # typer exports no base class for usage errors
            _give_up(OptionError(error.format_message(), "See `kvcalib --help`."))
        # Status 1 would tell a pipeline that the checkpoint was judged.
        traceback.print_exc()
        _give_up(KvcalibError(f"{type(error).__name__}: {error}", "Please report this bug."))
