"""`verify`: say what an engine will do with a checkpoint, and measure how well it will answer.

This is the static check, which needs no torch. verify_model.py goes on from there.
"""

from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.data.sources import resolve
from kvcalib.engines import engine_specs, judge
from kvcalib.engines.engine import Launch
from kvcalib.errors import OptionError
from kvcalib.evaluation.fit_record import judge_fit
from kvcalib.findings import Code
from kvcalib.options import Source, VerifyOptions, takes
from kvcalib.progress import Progress, silent
from kvcalib.report.page import check_report_path, with_report
from kvcalib.results import Result
from kvcalib.runtime.ranks import joined
from kvcalib.runtime.start import starting_device

from .subject import subject_of


@takes(VerifyOptions)
def verify(checkpoint: Source, *, progress: Progress = silent, **flags: Any) -> Result:
    """Judge what each engine will do with a checkpoint and, unless `static`, measure it.

    The keyword arguments are the command's flags, with `_` for `-`; `engine_args` lists the words
    after `--`. A faulty checkpoint gives a result whose `ok` is False. KvcalibError means that
    there is no verdict.
    """
    options = _checked(VerifyOptions(checkpoint=checkpoint, **flags))
    launch, revision = _launch(options)
    opened = open_checkpoint(options.checkpoint, revision)
    reference = open_checkpoint(options.reference) if options.reference else None
    result = _static_check(opened, launch, options)
    if reference is None or reference.decoder.fitted_context:
        result = result.adding(judge_fit(opened, options.max_kl))

    if not options.static and (result.measurable or options.server):
        with joined() as ranks:
            with starting_device(opened, options, ranks) as compute:
                from .verify_model import verify_model

            result = verify_model(opened, reference, result, options, compute, ranks, progress)
    elif not options.static:
        message = "Nothing was measured: this launch gives no working fp8 cache."
        result = result.adding([Code.NOT_MEASURED.finding(message)])
    return with_report(result, opened.name, options.report)


def _checked(options: VerifyOptions) -> VerifyOptions:
    engine_specs(options.engine)
    measuring = options.server or options.data or options.reference
    if options.static and (measuring or "max_kl" in options.model_fields_set):
        raise OptionError(
            "--static runs no model, so it takes no --server, --data, --reference or --max-kl.",
            "Drop one.",
        )
    if options.served_model and not options.server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")
    check_report_path(options.report)
    return options.model_copy(update={"data": tuple(map(resolve, options.data))})


def _launch(options: VerifyOptions) -> tuple[Launch, str | None]:
    """The launch to judge, and the revision that it serves."""
    launch = Launch(
        kv_cache_dtype=options.kv_cache_dtype,
        backend=options.backend,
        tp=options.tp,
        skip_layers=options.skip_layer,
        trust_remote_code=options.trust_remote_code,
        checked_live=bool(options.server),
        tested_length=options.max_length,
    )
    if options.engine_args is None:
        return launch, options.revision
    from kvcalib.engines.launch_line import with_line

    tp = options.tp if "tp" in options.model_fields_set else None
    launch = with_line(launch, options.engine, options.engine_args, tp, options.revision)
    return launch, launch.line.revision if launch.line else None


def _static_check(checkpoint: Checkpoint, launch: Launch, options: VerifyOptions) -> Result:
    judgement = judge(checkpoint, options.engine, launch)
    return Result(
        judgement.findings,
        judgement.predictions,
        strict=options.strict,
        allowed=options.allow,
        subject=subject_of(checkpoint),
    )
