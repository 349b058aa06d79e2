"""The part of `verify` that runs the model: the measured check and the live one."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.select import verification_rows
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.check import check_length, check_quality
from kvcalib.evaluation.live import ask_server, check_answers
from kvcalib.findings import Code, passes
from kvcalib.options import VerifyOptions
from kvcalib.progress import Progress
from kvcalib.results import Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks


def verify_model(
    checkpoint: Checkpoint,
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

    rows = verification_rows(job.encoder, options, compute.on_gpu)
    answers = None
    if options.server:  # first, so that a wrong URL fails before the model has run
        answers = ranks.from_leader(
            ask_server, options.server, options.served_model, job, rows, options.seed
        )
    result = static.adding(check_length(rows, options.max_length))
    result = check_quality(job, result, rows, options.max_kl)
    return ranks.from_leader(check_answers, job.alone(), result, answers) if answers else result
