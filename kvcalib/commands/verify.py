"""`verify`: say what an engine will do with a checkpoint, and measure how well it will answer."""

from dataclasses import replace
from typing import Any

from kvcalib.checkpoint.record import recorded_cache_flag
from kvcalib.errors import OptionError
from kvcalib.evaluation.fit_advice import advise_fit
from kvcalib.evaluation.launches import predict
from kvcalib.evaluation.pipeline import check, conclude
from kvcalib.options import Source, VerifyOptions, takes
from kvcalib.progress import Progress, silent
from kvcalib.report.page import write_report
from kvcalib.results import Result

from .checks import is_vllm_alone, opened


@takes(VerifyOptions)
def verify(checkpoint: Source, *, progress: Progress = silent, **flags: Any) -> Result:
    """Judge what each engine will do with a checkpoint and, unless `static`, measure it.

    The keyword arguments are the command's flags, with `_` for `-`; `engine_args` lists the words
    after `--`. A faulty checkpoint gives a result whose `ok` is False. KvcalibError means that
    there is no verdict.
    """
    options = VerifyOptions(checkpoint=checkpoint, **flags)
    _check_options(options)
    with opened(options, progress) as given:
        if is_vllm_alone(options) and not (given.launch.kv_cache_dtype or given.launch.line):
            launch = replace(given.launch, kv_cache_dtype=recorded_cache_flag(given.checkpoint))
            given = replace(given, launch=launch)
        checked = check(given, predict(given, given.launch))
        result = conclude(given, checked, advise_fit(given, checked))
    write_report(result, given.checkpoint.name, options.report)
    return result


def _check_options(options: VerifyOptions) -> None:
    measuring = options.run or options.server or options.data or options.reference or options.task
    if options.static and (measuring or "max_kl" in options.model_fields_set):
        raise OptionError(
            "--static runs no model, so it takes no --run, --server, --data, --reference, "
            "--task or --max-kl.",
            "Drop one.",
        )
    if options.served_model and not options.server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")
