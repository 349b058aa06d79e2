"""A launch on its way through the check, with all that is known of it so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.findings import Finding
from kvcalib.prediction import Prediction
from kvcalib.results import Advice, Observation, Quality, ServerGap, ServerInfo, Speed, TaskResult
from kvcalib.scales import KINDS

from .inputs import CheckInput


@dataclass(frozen=True)
class CheckedLaunch:
    """One engine, started with one launch. Each scorer fills in its own figures.

    A baseline is there to be compared with, and is never recommended: `compare` has one with a
    16-bit cache, and one with the checkpoint's scales set to 1.0.
    """

    launch: Launch
    prediction: Prediction
    findings: tuple[Finding, ...]
    is_baseline: bool = False
    served_length: int | None = None  # as the engine or the server gives it, if one ran
    quality: Quality | None = None
    advice: Advice | None = None
    observation: Observation | None = None
    speed: Speed | None = None
    server: tuple[ServerGap, ...] | None = None
    server_info: ServerInfo | None = None
    tasks: tuple[TaskResult, ...] | None = None

    @property
    def engine(self) -> str:
        return self.prediction.engine

    @property
    def figures(self) -> Observation | Quality | None:
        """The engine's own, if it was observed."""
        return self.observation or self.quality

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def is_unscaled_baseline(self) -> bool:
        """No flag sets a checkpoint's scales aside, so no command serves this one."""
        return self.is_baseline and self.prediction.kv_cache_dtype.is_quantised

    @property
    def to_simulate(self) -> Prediction | None:
        """None unless the launch gives a cache that kvcalib rounds to, with scales it can use."""
        prediction, cache = self.prediction, self.prediction.kv_cache_dtype
        if prediction.loads and self.is_baseline and not cache.is_quantised:
            return replace(prediction, layers=())
        scales = (x for layer in prediction.layers for kind in KINDS for x in layer.of(kind))
        usable = cache.scales_itself or all(0 < scale < math.inf for scale in scales)
        works = prediction.loads and cache.is_simulated and usable and prediction.layers
        return prediction.as_e4m3 if works else None

    def adding(self, findings: Iterable[Finding]) -> "CheckedLaunch":
        return replace(self, findings=(*self.findings, *findings))


def predict(
    given: CheckInput, launch: Launch, observed: Prediction | None = None
) -> list[CheckedLaunch]:
    """The static check, for each chosen engine. What was `observed` takes a prediction's place."""
    static = static_check(given.checkpoint, given.options.engine, launch, observed)
    return [
        CheckedLaunch(launch, own, tuple(f for f in static.findings if f.engine in (None, name)))
        for name, own in static.predictions.items()
    ]
