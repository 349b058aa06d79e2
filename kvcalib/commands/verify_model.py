"""The part of `verify` that runs the model: the measured check and the live one."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import calibration_record
from kvcalib.data.held_out import rows_to_verify_on
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.check import check_quality
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.live import ask_server, check_answers
from kvcalib.evaluation.measure import Trial
from kvcalib.evaluation.reference import open_reference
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
    options: VerifyOptions,
    compute: Compute,
    ranks: Ranks,
    progress: Progress,
) -> Result:
    try:
        job = Job.open(checkpoint, compute, options.trust_remote_code, ranks, progress)
    except UnsupportedError as error:
        if options.server or passes(static.findings):
            raise
        # The checkpoint has failed already, and that verdict stands without a run.
        return static.adding([Code.NOT_MEASURED.finding(f"Nothing was measured: {error}")])

    text = rows_to_verify_on(job.encoder, options, compute.on_gpu, calibration_record(checkpoint))
    truth = open_reference(job, reference, text) if reference else None
    answers = None
    if options.server:  # first, so that a wrong URL fails before the model has run
        answers = ranks.from_leader(
            ask_server, options.server, options.served_model, job, text, options.seed
        )
    result = static.adding([*judge_text(text, options.max_length), *judge_content(text)])
    result = check_quality(Trial.of(job, text, options.max_kl, truth), result)
    return ranks.from_leader(check_answers, job.alone(), result, answers) if answers else result
