"""The measured check: held-out text through the cache, with the scales that the engine will use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.attention.limits import specialised_faults
from kvcalib.engines.launch import can_skip
from kvcalib.errors import UnsupportedError
from kvcalib.evaluation.gates import judge_quality
from kvcalib.evaluation.gates.kl import CACHE_KL_CODES
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch
from kvcalib.findings import OBSERVE, Code, Finding, action_of, kvcalib_command, spans
from kvcalib.results import Advice

from .advice import advise
from .measure import measure, rehearse_check
from .tasks import rehearse_tasks, simulate_tasks


def score(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """A model that cannot be simulated is an error, unless the verdict stands without it."""
    try:
        simulated = iter(_simulate(given, [each for each in launches if each.to_simulate]))
    except UnsupportedError as error:
        if any(each.observation for each in launches) or all(each.errors for each in launches):
            finding = Code.NOT_MEASURED.finding(f"No layer was measured: {error}")
            return [each.adding([finding]) for each in launches]
        if any(each.engine != "trtllm" for each in launches) and action_of(error.fix) != "observe":
            error.fix = f"{error.fix} {OBSERVE}"
        raise
    return [next(simulated) if each.to_simulate else each for each in launches]


def _simulate(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    predictions = [each.to_simulate for each in launches if each.to_simulate]
    # Opening the tasks first refuses a wrong one before the model has run.
    with_tasks = given.options.task and not given.options.run and given.tasks
    if with_tasks and launches:
        given.job_for(None).rehearse(rehearse_tasks, given, predictions)
    if given.reference and launches:  # whose pass comes first
        given.job_for(None).rehearse(rehearse_check, given, predictions)
    qualities = zip(launches, measure(given, predictions), strict=True)
    measured = [_advised(given, replace(each, quality=quality)) for each, quality in qualities]
    if with_tasks and launches:
        tasks = zip(measured, simulate_tasks(given, predictions), strict=True)
        measured = [replace(each, tasks=own) for each, own in tasks]
    return [each.adding(_slower_kernels()) for each in measured]


def _advised(given: CheckInput, launch: CheckedLaunch) -> CheckedLaunch:
    """With the layers to leave in 16 bits, if nothing is wrong but that fp8 loses too much."""
    prediction, quality = launch.to_simulate, launch.quality
    assert prediction and quality
    findings = judge_quality(quality, prediction, given.checkpoint)
    errors = {finding.code for finding in findings if finding.severity == "error"}
    skippable = prediction.kv_cache_dtype.is_fp8 and can_skip(prediction) and not launch.is_baseline
    if not (skippable and errors and errors <= CACHE_KL_CODES) or quality.is_nonsense:
        return launch
    advice = advise(given, prediction, quality)
    return replace(launch, advice=advice).adding([_advice_finding(advice, launch.engine)])


def _slower_kernels() -> Iterator[Finding]:
    for fault in specialised_faults:
        message = f"{fault} cannot build the faster kernels, so the plain ones ran."
        yield Code.SLOWER_KERNEL.finding(message, "The verdict holds. For speed, upgrade kvcalib.")


def _advice_finding(advice: Advice | None, engine: str) -> Finding:
    if advice is None:
        message = "No fp8 layer at all fits within the KL limit."
        return Code.SKIP_LAYERS.finding(message, "Serve with a 16-bit cache.", engine)
    message = (
        f"With layers {spans(advice.skip_layers)} left in 16 bits, the measured KL is "
        f"{advice.kl:.3g}, and the cache is {advice.cache_growth:.0%} larger."
    )
    verify = kvcalib_command("verify", *(f"--skip-layer {layer}" for layer in advice.skip_layers))
    fix = (
        f"Check that launch with {verify}. Serve it with "
        f"`{advice.serve_command}`. Leave out --enforce-eager: with skipped layers, vLLM crashes."
    )
    return Code.SKIP_LAYERS.finding(message, fix, engine)
