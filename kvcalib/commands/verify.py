"""`verify`: say what an engine will do with a checkpoint, and measure how well it will answer.

This is the static check, which needs no torch. verify_engine.py and verify_model.py go on from
there.
"""

from dataclasses import replace
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.data.sources import resolve
from kvcalib.engines import engine_specs, judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.judgement import parse_engines
from kvcalib.errors import OptionError
from kvcalib.evaluation.fit_record import judge_fit
from kvcalib.findings import Code
from kvcalib.options import Source, VerifyOptions, takes
from kvcalib.progress import Progress, launched_rank, silent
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
    result, text = _static_check(opened, launch, options), None
    if options.run:
        from .verify_engine import verify_engine

        result, text = verify_engine(opened, reference, result, launch, options, progress)

    if not options.static and (result.measurable or options.server):
        with joined() as ranks:
            with starting_device(opened, options, ranks) as compute:
                from .verify_model import verify_model

            models = (opened, reference)
            result = verify_model(*models, result, text, options, compute, ranks, progress)
    elif not options.static and not result.observation:
        message = "Nothing was measured: this launch gives no working fp8 cache with static scales."
        result = result.adding([Code.NOT_MEASURED.finding(message)])

    if result.observation:
        from kvcalib.evaluation.observed.verdict import judge_observation

        result = result.adding(judge_observation(result.observation, result.quality))
    result = _with_measured_at_one(result)
    # Only the measured check tries a fit to the end of its context.
    if reference is None or reference.decoder.fitted_context or not result.qualities:
        result = result.adding(judge_fit(opened, options.max_kl))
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
    engine_specs(options.engine)
    measuring = options.run or options.server or options.data or options.reference
    if options.static and (measuring or "max_kl" in options.model_fields_set):
        raise OptionError(
            "--static runs no model, so it takes no --run, --server, --data, --reference or "
            "--max-kl.",
            "Drop one.",
        )
    if options.served_model and not options.server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")
    if options.run:
        _check_run(options)
    elif given := sorted({"engine_python", "engine_timeout"} & options.model_fields_set):
        raise OptionError(
            f"--{given[0].replace('_', '-')} is for an engine to start.", "Add --run."
        )
    check_report_path(options.report)
    return options.model_copy(update={"data": tuple(map(resolve, options.data))})


def _check_run(options: VerifyOptions) -> None:
    if [engine.name for engine, _ in parse_engines(options.engine)] != ["vllm"]:
        fix = "Check another engine with `kvcalib verify CHECKPOINT --server URL`."
        raise OptionError("--run starts vLLM, and no other engine.", fix)
    if launched_rank() is not None:
        raise OptionError(
            "--run starts the engine's own ranks.", "Leave out torchrun, and give --tp."
        )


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
        gpu=options.gpu,
        observing=options.run,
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
