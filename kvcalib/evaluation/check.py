"""The measured check: held-out text through the fp8 cache, with the scales the engine will use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcalib.attention.limits import specialised_faults
from kvcalib.checkpoint.record import identify
from kvcalib.engines.launch import can_skip
from kvcalib.findings import Code, Finding, spans
from kvcalib.prediction import Prediction
from kvcalib.results import Advice, Quality, Result, Subject

from .advice import advise
from .gates import judge_quality
from .gates.evidence import judge_model
from .gates.kl import CACHE_KL_CODES
from .measure import Trial, measure


def check_quality(trial: Trial, static: Result) -> Result:
    """Add to a static result the measurements of each engine whose cache can be measured."""
    predictions = static.measurable
    if not predictions:
        return static
    qualities = measure(trial, predictions)
    result = replace(static, qualities=qualities, subject=measured_subject(static.subject, trial))
    result = result.adding([*judge_model(next(iter(qualities.values()))), *slower_kernels()])
    for name, prediction in predictions.items():
        quality = qualities[name]
        findings = judge_quality(quality, prediction, trial.job.checkpoint)
        result = result.adding(findings)
        if skipping_may_help(prediction, quality, findings):
            advice = advise(trial.caching_as(prediction), prediction, quality)
            result = replace(result, advice=advice).adding([_advice_finding(advice, name)])
    return result


def measured_subject(subject: Subject | None, trial: Trial) -> Subject | None:
    reference = identify(trial.reference.checkpoint)["model"] if trial.reference else None
    compute = trial.job.compute
    return subject and replace(
        subject,
        data=str(trial.text),
        reference=reference,
        device=compute.device_name,
        dtype=compute.name,
    )


def skipping_may_help(
    prediction: Prediction, quality: Quality, findings: Sequence[Finding]
) -> bool:
    """Any error but the KL's has a remedy of its own, which should come first."""
    errors = {finding.code for finding in findings if finding.severity == "error"}
    skippable = (
        prediction.kv_cache_dtype.is_fp8 and can_skip(prediction) and not quality.is_nonsense
    )
    return skippable and bool(errors) and errors <= CACHE_KL_CODES


def slower_kernels() -> Iterator[Finding]:
    for fault in specialised_faults:
        message = f"{fault} cannot build the faster prefill kernel, so the plain one ran."
        yield Code.SLOWER_KERNEL.finding(message, "The verdict holds. For speed, upgrade kvcalib.")


def _advice_finding(advice: Advice | None, engine: str) -> Finding:
    if advice is None:
        message = "No fp8 layer at all fits within the KL limit."
        return Code.SKIP_LAYERS.finding(message, "Serve with a 16-bit cache.", engine)
    message = (
        f"With layers {spans(advice.skip_layers)} left in 16 bits, the measured KL is "
        f"{advice.kl:.3g}, and the cache is {advice.cache_growth:.0%} larger."
    )
    flags = " ".join(f"--skip-layer {layer}" for layer in advice.skip_layers)
    fix = (
        f"Check that launch with `kvcalib verify CHECKPOINT {flags}`. Serve it with "
        f"`{advice.serve_command}`. Leave out --enforce-eager: with skipped layers, vLLM crashes."
    )
    return Code.SKIP_LAYERS.finding(message, fix, engine)
