"""From what each cache cost to a table, and a recommendation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.findings import Code, Finding
from kvcalib.results import Candidate, Observation, Quality, Result, Speed, TaskResult

from .candidates import Trying, without_scales
from .gates.fixes import edits_to_try
from .gates.kl import CACHE_KL_CODES
from .tasks.verdict import judge_tasks

_LOSSES = {*CACHE_KL_CODES, Code.ENGINE_KL, Code.TASK_DROP}


@dataclass(frozen=True)
class Tried:
    """`findings` are those on its `figures`."""

    trying: Trying
    figures: Quality | Observation
    findings: Sequence[Finding]
    speed: Speed | None
    tasks: tuple[TaskResult, ...] | None = None

    def with_tasks(self, tasks: Iterable[TaskResult]) -> "Tried":
        own = tuple(replace(task, engine=self.trying.prediction.engine) for task in tasks)
        return replace(self, tasks=own, findings=[*self.findings, *judge_tasks((), own)])

    @property
    def errors(self) -> list[Finding]:
        """Any but a loss in answers comes first, since it has a remedy of its own."""
        errors = (f for f in (*self.trying.findings, *self.findings) if f.severity == "error")
        return sorted(errors, key=lambda finding: finding.code in _LOSSES)

    @property
    def candidate(self) -> Candidate:
        prediction, capacity = self.trying.prediction, self.trying.prediction.capacity
        return Candidate(
            name=self.trying.name,
            cache=prediction.kv_cache_dtype.value,
            backend=prediction.backend,
            skip_layers=prediction.skip_layers,
            kl=self.figures.kl,
            kl_interval=self.figures.kl_interval,
            kl_decode=self.figures.kl_decode,
            max_kl=self.figures.max_kl,
            faults=tuple(dict.fromkeys(finding.code for finding in self.errors)),
            bytes_per_token=capacity.bytes_per_token if capacity else None,
            bytes_per_token_16bit=capacity.bytes_per_token_16bit if capacity else None,
            speed=self.speed,
            serve_command=prediction.serve_command if self.trying.is_servable else None,
            guesses=prediction.guesses,
            tasks=self.tasks,
        )


def conclude(result: Result, checkpoint: Checkpoint, tried: Sequence[Tried]) -> Result:
    """The verdict is on the fastest cache that passes or, if none does, on the nearest."""
    if not tried:
        message = "None of these caches can be served and measured."
        return result.adding([Code.NO_CACHE_PASSES.finding(message, "Give others with --cache.")])
    servable = [each for each in tried if each.trying.is_servable]
    best = max((each for each in servable if not each.errors), key=_merit, default=None)
    shown = best or min(servable, key=lambda each: _or_worst(each.figures.kl))
    rows = sorted(tried, key=lambda each: -(each.candidate.bytes_per_token or 0))
    prediction, figures = shown.trying.prediction, shown.figures
    result = replace(
        result,
        engines={prediction.engine: prediction},
        qualities={prediction.engine: figures} if isinstance(figures, Quality) else {},
        observation=figures if isinstance(figures, Observation) else None,
        tasks=shown.tasks,
        candidates=tuple(replace(each.candidate, recommended=each is best) for each in rows),
    )
    result = result.adding(without_scales([each.trying for each in tried]))
    result = result.adding([*shown.trying.findings, *shown.findings])
    return result.adding(_what_may_help(checkpoint, tried, best, shown))


def _merit(tried: Tried) -> tuple[float, float, float]:
    """Decode speed, then size, then error. A cache that nobody timed comes last."""
    speed, size = tried.speed, tried.candidate.bytes_per_token
    rate = (speed.decode_tokens_per_second or speed.decode) if speed else None
    return rate or 0.0, -(size or math.inf), -tried.figures.kl


def _what_may_help(
    checkpoint: Checkpoint, tried: Sequence[Tried], best: Tried | None, shown: Tried
) -> Iterator[Finding]:
    fp8 = next((each for each in tried if each.trying.is_plain_fp8 and each.errors), None)
    fix = ""
    if fp8:
        fault = fp8.errors[0]
        is_loss = fault.code in _LOSSES
        fix = edits_to_try(checkpoint, fp8.trying.prediction) if is_loss else fault.fix
    if best is None:
        message = f"No cache passes. The nearest is {shown.trying.name}."
        yield Code.NO_CACHE_PASSES.finding(message, fix or "Give others with --cache.")
    elif fp8:
        message = f"{fp8.trying.name} does not pass ({fault.code}). {fault.message}"
        yield Code.FP8_FAILS.finding(message, fix, fault.engine, fault.layer)


def _or_worst(kl: float) -> float:
    return math.inf if math.isnan(kl) else kl
