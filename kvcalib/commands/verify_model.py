"""The part of `verify` that runs the model: the measured check and the live one."""

from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import calibration_record
from kvcalib.data.held_out import HeldOut, rows_to_verify_on
from kvcalib.engines.fixes import OBSERVE
from kvcalib.engines.launch import Launch
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.check import check_quality
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.live import ask_server, check_answers
from kvcalib.evaluation.measure import Trial
from kvcalib.evaluation.reference import open_reference
from kvcalib.evaluation.tasks.exam import TaskSet
from kvcalib.findings import Code, passes
from kvcalib.options import VerifyOptions
from kvcalib.progress import Progress
from kvcalib.results import Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks


def verify_model(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    static: Result,
    text: HeldOut | None,
    launch: Launch,
    options: VerifyOptions,
    compute: Compute,
    ranks: Ranks,
    progress: Progress,
) -> Result:
    """`text` is given if the engine has scored it already, under --run."""
    if static.observation and options.device == "auto" and not (compute.on_gpu or options.server):
        message = "kvcalib's own torch has no GPU, so no layer was measured."
        return static.adding([Code.NOT_MEASURED.finding(message, "Give `--device cpu` to wait.")])
    job = None
    try:
        job = Job.open(checkpoint, compute, options.trust_remote_code, ranks, progress)
        return _measured(job, reference, static, text, launch, options)
    except UnsupportedError as error:
        if static.observation and not options.server:
            return static.adding([Code.NOT_MEASURED.finding(f"No layer was measured: {error}")])
        if job or options.server or passes(static.findings):
            if "vllm" in static.engines and "--run" not in error.fix:
                error.fix = f"{error.fix} {OBSERVE}"
            raise
        # The checkpoint has failed already, and that verdict stands without a run.
        return static.adding([Code.NOT_MEASURED.finding(f"Nothing was measured: {error}")])


def _measured(
    job: Job,
    reference: Checkpoint | None,
    result: Result,
    text: HeldOut | None,
    launch: Launch,
    options: VerifyOptions,
) -> Result:
    ranks, record = job.ranks, calibration_record(job.checkpoint)
    if text is None:
        text = rows_to_verify_on(job.encoder, options, job.compute.on_gpu, record)
        result = result.adding([*judge_text(text, options.max_length), *judge_content(text)])
    truth = open_reference(job, reference, text) if reference else None
    answers = exam = None
    if options.task and result.measurable and not options.run:  # the engine has done them
        exam = TaskSet.of(job.encoder, options, job.compute.on_gpu, launch.fixed_length)
    if options.server:  # first, so that a wrong URL fails before the model has run
        answers = ranks.from_leader(
            ask_server, options.server, options.served_model, job, text, options.seed
        )
    result = check_quality(Trial.of(job, text, options.max_kl, truth), result)
    if exam:
        result = replace(result, tasks=exam.predicted(job, truth, result.measurable))
    return ranks.from_leader(check_answers, job.alone(), result, answers) if answers else result
