"""`verify`: say what an engine will do with a checkpoint, and measure how well it will answer.

This is the static check, which needs no torch. verify_engine.py and verify_model.py go on from
there.
"""

from dataclasses import replace
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.checkpoint.record import judge_record
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.errors import OptionError
from kvcalib.evaluation.tasks.verdict import judge_tasks
from kvcalib.findings import Code
from kvcalib.options import Source, VerifyOptions, takes
from kvcalib.progress import Progress, silent
from kvcalib.report.page import with_report
from kvcalib.results import Result
from kvcalib.runtime.ranks import joined
from kvcalib.runtime.start import starting_device

from .checks import checked, launch_of, with_fit_judged
from .subject import subject_of


@takes(VerifyOptions)
def verify(checkpoint: Source, *, progress: Progress = silent, **flags: Any) -> Result:
    """Judge what each engine will do with a checkpoint and, unless `static`, measure it.

    The keyword arguments are the command's flags, with `_` for `-`; `engine_args` lists the words
    after `--`. A faulty checkpoint gives a result whose `ok` is False. KvcalibError means that
    there is no verdict.
    """
    options = _checked(VerifyOptions(checkpoint=checkpoint, **flags))
    launch, revision = launch_of(options, options.kv_cache_dtype, bool(options.server))
    opened = open_checkpoint(options.checkpoint, revision)
    reference = open_checkpoint(options.reference) if options.reference else None
    result, text = _static_check(opened, launch, options), None
    if options.run:
        from .verify_engine import verify_engine

        result, text = verify_engine(opened, reference, result, launch, options, progress)

    if not options.static and (result.measurable or options.server):
        with joined() as ranks:
            with starting_device(opened, options, ranks) as compute:
                from .verify_model import verify_model

            models = (opened, reference)
            result = verify_model(*models, result, text, launch, options, compute, ranks, progress)
    elif not options.static and not result.observation:
        message = "Nothing was measured: this launch gives no working cache that kvcalib rounds to."
        result = result.adding([Code.NOT_MEASURED.finding(message)])

    if result.observation:
        from kvcalib.evaluation.observed.verdict import judge_observation

        result = result.adding(judge_observation(result.observation, result.quality))
    result = with_fit_judged(_with_measured_at_one(result), opened, reference, options.max_kl)
    result = result.adding(judge_tasks(options.task, result.tasks or ()))
    return with_report(result, opened.name, options.report)


def _with_measured_at_one(result: Result) -> Result:
    """Weights that take no scales are no fault once 1.0 has been measured: that then decides."""
    measured = {*result.qualities, *(["vllm"] if result.observation else [])}
    findings = (
        replace(finding, severity="warning")
        if finding.code == Code.SCALES_RULED_OUT and finding.engine in measured
        else finding
        for finding in result.findings
    )
    return replace(result, findings=tuple(findings))


def _checked(options: VerifyOptions) -> VerifyOptions:
    measuring = options.run or options.server or options.data or options.reference or options.task
    if options.static and (measuring or "max_kl" in options.model_fields_set):
        raise OptionError(
            "--static runs no model, so it takes no --run, --server, --data, --reference, "
            "--task or --max-kl.",
            "Drop one.",
        )
    if options.served_model and not options.server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")
    return checked(options)


def _static_check(checkpoint: Checkpoint, launch: Launch, options: VerifyOptions) -> Result:
    judgement = static_check(checkpoint, options.engine, launch)
    return Result(
        (*judgement.findings, *judge_record(checkpoint)),
        judgement.predictions,
        strict=options.strict,
        allowed=options.allow,
        subject=subject_of(checkpoint),
    )
