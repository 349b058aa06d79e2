"""The measured check: held-out text through the fp8 cache, with the scales the engine will use."""

from dataclasses import replace

from kvcalib.data.rows import Rows
from kvcalib.engines.skip import can_skip
from kvcalib.findings import Code, Finding, spans
from kvcalib.results import Advice, Result
from kvcalib.runtime.job import Job

from .advice import advise
from .gates import judge_quality
from .measure import measure

_KL_ERRORS = {Code.HIGH_KL, Code.HIGH_DECODE_KL}


def check_quality(job: Job, static: Result, rows: Rows, limit: float) -> Result:
    """Add to a static result the measurements of each engine whose cache can be measured."""
    predictions = static.measurable
    if not predictions:
        return static
    qualities = measure(job, predictions, rows)
    findings = [
        finding
        for name, prediction in predictions.items()
        for finding in judge_quality(qualities[name], prediction, limit)
    ]
    result = replace(static, qualities=qualities).adding(findings)
    for name, prediction in predictions.items():
        errors = {f.code for f in findings if f.engine == name and f.severity == "error"}
        # Any other error has a remedy of its own, which should come first.
        if can_skip(prediction) and Code.HIGH_KL in errors and errors <= _KL_ERRORS:
            advice = advise(job, prediction, rows, qualities[name].kl, limit)
            result = replace(result, advice=advice).adding([_advice_finding(advice, name)])
    return result


def _advice_finding(advice: Advice | None, engine: str) -> Finding:
    if advice is None:
        message = "No fp8 layer at all fits within the KL limit."
        return Code.SKIP_LAYERS.finding(message, "Serve with a 16-bit cache.", engine)
    message = (
        f"With layers {spans(advice.skip_layers)} left in 16 bits, the measured KL is "
        f"{advice.kl:.3g}, and the cache is {advice.cache_growth:.0%} larger."
    )
    fix = f"Serve with `{advice.serve_command}`, and without --enforce-eager, which it crashes."
    return Code.SKIP_LAYERS.finding(message, fix, engine)


def check_length(rows: Rows, max_length: int | None) -> list[Finding]:
    if max_length is None or rows.longest >= max_length:
        return []
    message = f"The longest row has {rows.longest:,} tokens, so {max_length:,} was not tested."
    return [Code.LENGTH_NOT_REACHED.finding(message, "Give longer rows with --data.")]
