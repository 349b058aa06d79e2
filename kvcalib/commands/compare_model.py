"""The part of `compare` that runs the model: every candidate is a stream of one pass."""

from collections.abc import Sequence
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import calibration_record
from kvcalib.data.held_out import rows_to_verify_on
from kvcalib.engines.vllm.speed import benchmark_speed
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.advice import advise
from kvcalib.evaluation.candidates import Trying, judged, with_scale_one
from kvcalib.evaluation.check import measured_subject, skipping_may_help, slower_kernels
from kvcalib.evaluation.comparison import Tried, conclude
from kvcalib.evaluation.gates import judge_quality
from kvcalib.evaluation.gates.evidence import judge_content, judge_model, judge_text
from kvcalib.evaluation.measure import Trial, measure
from kvcalib.evaluation.reference import open_reference
from kvcalib.evaluation.tasks.exam import TaskSet
from kvcalib.findings import Finding
from kvcalib.options import CompareOptions
from kvcalib.progress import Progress
from kvcalib.results import Quality, Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks


def compare_model(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    wanted: Sequence[Trying],
    result: Result,
    options: CompareOptions,
    compute: Compute,
    ranks: Ranks,
    progress: Progress,
) -> Result:
    obstacles = [_obstacle(trying) for trying in wanted]
    result = result.adding(filter(None, obstacles))
    usable = [trying for trying, obstacle in zip(wanted, obstacles, strict=True) if not obstacle]
    if not usable:
        return conclude(result, checkpoint, [])
    try:
        job = Job.open(checkpoint, compute, options.trust_remote_code, ranks, progress)
        record = calibration_record(checkpoint)
        text = rows_to_verify_on(job.encoder, options, compute.on_gpu, record)
        truth = open_reference(job, reference, text) if reference else None
        trial = Trial.of(job, text, options.max_kl, truth)
        exam = TaskSet.of(job.encoder, options, compute.on_gpu, wanted[0].launch.fixed_length)
        tried = _measured(trial, list(with_scale_one(usable)))
        if not options.skip_layer:
            tried += _measured(trial, _advised(trial, tried, options))
        if exam.tasks:
            predictions = {each.trying.name: each.trying.prediction.as_e4m3 for each in tried}
            tasks = exam.predicted(job, truth, predictions)
            tried = [t.with_tasks(x for x in tasks if x.engine == t.trying.name) for t in tried]
    except UnsupportedError as error:
        error.fix = f"{error.fix} To compare caches on your own vLLM, add `--run`."
        raise
    result = replace(result, subject=measured_subject(result.subject, trial))
    result = result.adding([*judge_text(text, options.max_length), *judge_content(text)])
    result = conclude(result, checkpoint, tried)
    return result.adding([*judge_model(result.qualities["vllm"]), *slower_kernels()])


def _obstacle(trying: Trying) -> Finding | None:
    cache = trying.prediction.kv_cache_dtype
    if error := trying.error:
        return trying.left_out(error.message, error.fix if trying.is_plain_fp8 else "")
    if cache.is_quantised and not cache.is_simulated:
        return trying.left_out("kvcalib cannot round to it.", "Add `--run` to observe it.")
    return None


def _measured(trial: Trial, wanted: Sequence[Trying]) -> list[Tried]:
    wanted = [_without_unused_scales(trying) for trying in wanted]
    predictions = {trying.name: trying.prediction.as_e4m3 for trying in wanted}
    qualities, checkpoint = measure(trial, predictions), trial.job.checkpoint
    return [
        Tried(
            trying,
            qualities[name],
            judge_quality(qualities[name], prediction, checkpoint),
            benchmark_speed(prediction),
        )
        for trying, (name, prediction) in zip(wanted, predictions.items(), strict=True)
    ]


def _without_unused_scales(trying: Trying) -> Trying:
    """A 16-bit cache is measured as one that has no rounded layer."""
    if trying.prediction.kv_cache_dtype.is_quantised:
        return trying
    return replace(trying, prediction=replace(trying.prediction, layers=()))


def _advised(trial: Trial, tried: Sequence[Tried], options: CompareOptions) -> list[Trying]:
    """fp8 with the fewest layers skipped that let it pass, if it loses too much in all of them."""
    for each in tried:
        quality, prediction = each.figures, each.trying.prediction.as_e4m3
        assert isinstance(quality, Quality)
        helps = each.trying.is_plain_fp8 and skipping_may_help(prediction, quality, each.findings)
        if helps and (advice := advise(trial.caching_as(prediction), prediction, quality)):
            launch = replace(each.trying.launch, skip_layers=advice.skip_layers)
            return [judged(trial.job.checkpoint, options.engine, launch)]
    return []
