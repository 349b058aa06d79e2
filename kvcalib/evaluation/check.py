"""The measured check: held-out text through the fp8 cache, with the scales the engine will use."""

from dataclasses import replace

from kvcalib.checkpoint.record import identify
from kvcalib.engines.skip import can_skip
from kvcalib.findings import Code, Finding, spans
from kvcalib.prediction import Prediction
from kvcalib.results import Advice, Result, Subject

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
    result = replace(static, qualities=qualities, subject=_measured(static.subject, trial))
    result = result.adding(judge_model(next(iter(qualities.values()))))
    for name, prediction in predictions.items():
        quality = qualities[name]
        findings = judge_quality(quality, prediction, trial.job.checkpoint)
        result = result.adding(findings)
        if not quality.is_nonsense and _skipping_may_help(prediction, findings):
            advice = advise(trial.caching_as(prediction), prediction, quality)
            result = replace(result, advice=advice).adding([_advice_finding(advice, name)])
    return result


def _measured(subject: Subject | None, trial: Trial) -> Subject | None:
    reference = identify(trial.reference.checkpoint)["model"] if trial.reference else None
    compute = trial.job.compute
    return subject and replace(
        subject,
        data=str(trial.text),
        reference=reference,
        device=compute.device_name,
        dtype=compute.name,
    )


def _skipping_may_help(prediction: Prediction, findings: list[Finding]) -> bool:
    """Any error but the KL's has a remedy of its own, which should come first."""
    errors = {finding.code for finding in findings if finding.severity == "error"}
    return can_skip(prediction) and bool(errors) and errors <= CACHE_KL_CODES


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
