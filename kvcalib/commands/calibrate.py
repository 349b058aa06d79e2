"""`calibrate`: measure a model's scales, write them where engines find them, and prove the result.

This is the preflight, which needs no torch. calibrate_model.py goes on from there.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.checkpoint.write import choose_destination, reserved
from kvcalib.data.sources import local_paths
from kvcalib.engines.judgement import parse_engines
from kvcalib.engines.remedies import scales_from_elsewhere
from kvcalib.errors import OptionError, UnreadableWeights
from kvcalib.findings import kvcalib_command
from kvcalib.options import DEFAULT_LENGTH, CalibrateOptions, Source, takes
from kvcalib.progress import Forecast, Progress, silent
from kvcalib.report.page import check_report_path, write_report
from kvcalib.results import Result
from kvcalib.runtime.ranks import joined
from kvcalib.runtime.start import starting_device

from .checks import check_lengths
from .output import plan_output
from .recipe import load_recipe


@takes(CalibrateOptions)
def calibrate(
    model: Source, output: Source | None = None, *, progress: Progress = silent, **flags: Any
) -> Result:
    """Measure a model's scales, write them into a checkpoint, and verify it.

    The keyword arguments are the command's flags, with `_` for `-`. Raises KvcalibError if the job
    cannot be done; nothing is then written, unless its `fix` says so. If the output fails its
    check, the result's `ok` is False. A new folder then stays, and an existing one is not replaced.
    """
    progress = Forecast(progress)  # the job's time counts from here
    options = CalibrateOptions(model=model, output=output, **flags)
    options = options.model_copy(update=dict(load_recipe(options.recipe, flags)))
    if not options.cache.is_fp8:
        options = _for_4_bits(options, flags)
    check_report_path(options.report)
    source = open_checkpoint(options.model, options.revision)
    options = _with_context(options, source, flags.get("max_length"))

    with joined() as ranks:
        destination = ranks.from_leader(
            choose_destination,
            source.files,
            options,
            data=[str(path) for source in options.data for path in local_paths(source)],
        )
        with ranks.leader_holds(nullcontext() if options.dry_run else reserved(destination)):
            planned = plan_output(source, destination, options, ranks)
            with starting_device(source, options, ranks) as compute:
                from .calibrate_model import calibrate_model

            try:
                result = calibrate_model(planned, options, compute, ranks, progress)
            except UnreadableWeights as error:
                error.fix = scales_from_elsewhere(source, options.engine)
                raise
    write_report(result, source.name if options.dry_run else destination.name, options.report)
    return result


def _with_context(options: CalibrateOptions, source: Checkpoint, asked: object) -> CalibrateOptions:
    """No row is longer than `context`, which under --fit is always a number.

    A recipe's length gives way to it. One that was `asked` for with --max-length does not.
    """
    check_lengths(options, source)
    if (options.align or options.fit) and options.cache.is_fp8 and options.method != "search":
        flag = "--fit" if options.fit else "--align"
        raise OptionError(f"{flag} builds on the search.", "Use --method search.")
    if options.fit and options.in_place:
        raise OptionError(
            "--fit changes the model, and is proved against the source, so it keeps that source.",
            "Give another folder with -o.",
        )
    whole = source.decoder.context
    if not (context := options.context or (whole if options.fit else None)):
        if options.fit:
            raise OptionError(
                f"{source.name}'s config gives no context.", "Give one with --context."
            )
        return options
    if asked and options.max_length and options.max_length > context:
        raise OptionError(
            f"--max-length {options.max_length:,} is beyond the --context of {context:,} tokens.",
            "Lower it, or leave it out.",
        )
    shorter = context if context < min(DEFAULT_LENGTH, whole or DEFAULT_LENGTH) else None
    length = min(options.max_length, context) if options.max_length else shorter
    return options.model_copy(update={"context": context, "max_length": length})


def _for_4_bits(options: CalibrateOptions, flags: Mapping[str, Any]) -> CalibrateOptions:
    """NVFP4 has a scale for each block of values, so the checkpoint's only has to hold the range.

    That is amax / 448, and not a sixth of it: a B200's kernel widens the values to e4m3.
    """
    flag, takes_none = f"--cache-dtype {options.cache_dtype}", options.cache.scales_itself
    if takes_none and not (options.align or options.fit):
        raise OptionError(
            f"{flag} takes no scales, so there is nothing to calibrate.",
            "Add --fit, to edit Q and K for it. To measure it as it is, run "
            f"{kvcalib_command('verify', '--kv-cache-dtype', options.cache_dtype)}.",
        )
    unsuited = {
        "--method search": flags.get("method") == "search",
        "--method amax": takes_none and flags.get("method") == "amax",
        "--headroom": takes_none and flags.get("headroom") is not None,
        "--granularity head": options.granularity == "head",
        "an --engine other than vllm": any(
            e.name != "vllm" for e, _ in parse_engines(options.engine)
        ),
    }
    if given := [name for name, is_given in unsuited.items() if is_given]:
        raise OptionError(f"{flag} does not go with {given[0]}.", "Drop one.")
    return options if takes_none else options.model_copy(update={"method": "amax"})
