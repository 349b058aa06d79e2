"""The measured check: held-out text through the fp8 cache, with the scales the engine will use."""

from dataclasses import replace

from ..data.rows import Rows
from ..job import Job
from ..report.findings import Finding
from ..report.results import Result
from .gates import judge_quality
from .measure import measure


def check_quality(job: Job, static: Result, rows: Rows, max_kl: float | None = None) -> Result:
    """Add to a static result the measurements of each engine whose cache can be measured."""
    predictions = static.measurable
    if not predictions:
        return static
    qualities = measure(job, predictions, rows)
    findings = [
        finding
        for name, prediction in predictions.items()
        for finding in judge_quality(qualities[name], prediction, max_kl)
    ]
    return replace(static, qualities=qualities).adding(findings)


def check_length(rows: Rows, max_length: int | None) -> list[Finding]:
    if max_length is None or rows.longest >= max_length:
        return []
    message = f"The longest row has {rows.longest:,} tokens, so {max_length:,} was not tested."
    return [Finding("length-not-reached", "warning", message, "Give longer rows with --data.")]
