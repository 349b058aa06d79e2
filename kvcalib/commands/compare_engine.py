"""The part of `compare` that starts the user's vLLM: for each candidate, to score and to time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.evaluation.candidates import Trying, left_out
from kvcalib.evaluation.comparison import Tried, conclude
from kvcalib.evaluation.observed.ask import Asked, Reply, ask_launch, ask_reference
from kvcalib.evaluation.observed.process import EngineFailure
from kvcalib.evaluation.observed.timing import time_launch
from kvcalib.evaluation.observed.verdict import judge_observation, observation_of
from kvcalib.evaluation.tasks.exam import TaskSet
from kvcalib.options import CompareOptions
from kvcalib.progress import Progress
from kvcalib.results import Result, Speed

from .verify_engine import as_seen, engine_of, what_to_ask, with_text

_ADVICE = "Without `--run`, compare advises which; then give each with `--skip-layer`."


def compare_engine(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    wanted: Sequence[Trying],
    result: Result,
    options: CompareOptions,
    progress: Progress,
) -> Result:
    """The engine has the last word on what it can serve, so each launch is started."""
    asked, exam, evidence = what_to_ask(checkpoint, reference, wanted[0].launch, options)
    observer, tried = _Observer(checkpoint, reference, asked, exam, options, progress), []
    for trying in wanted:
        try:
            tried += observer.observe(trying)
        except EngineFailure as failure:
            result = result.adding([trying.left_out(f"vLLM {failure}", failure.where)])
    if not options.skip_layer and any(t.trying.is_plain_fp8 and t.errors for t in tried):
        reason = "The engine does not show which layers cost the most."
        result = result.adding([left_out("fp8 with layers skipped", reason, _ADVICE)])
    result = with_text(result, asked.text, reference).adding(evidence)
    return conclude(result, checkpoint, _against_16_bits(tried))


@dataclass
class _Observer:
    """`truth` is asked for once, when the first launch has shown the model's dtype."""

    checkpoint: Checkpoint
    reference: Checkpoint | None
    asked: Asked
    exam: TaskSet
    options: CompareOptions
    progress: Progress
    truth: Reply | None = None

    def observe(self, trying: Trying) -> list[Tried]:
        """With fp8 at 1.0 before it, if it is fp8 with scales."""
        checkpoint, asked = self.checkpoint, self.asked
        engine = engine_of(trying.prediction, self.options, self.progress)
        ours = ask_launch(engine, checkpoint, asked, trying.name)
        if self.truth is None:
            self.truth = ask_reference(engine, checkpoint, self.reference, asked, ours.seen)
        launch, seen = trying.launch, (ours.seen, self.truth.seen)
        trying = Trying.of(
            launch, as_seen(checkpoint, launch, trying.prediction, *seen, self.options)
        )
        tried = [self._judged(trying, ours, time_launch(engine, checkpoint, self.truth.seen))]
        if trying.is_plain_fp8 and trying.prediction.has_scales:
            at_one = trying.at_one()
            unscaled = ask_launch(engine, checkpoint, asked, at_one.name, clears_scales=True)
            tried.insert(0, self._judged(at_one, unscaled, None))
        return tried

    def _judged(self, trying: Trying, ours: Reply, speed: Speed | None) -> Tried:
        assert self.truth is not None
        seen = observation_of(ours, self.truth, self.asked.text, self.options.max_kl)
        tried = Tried(trying, seen, list(judge_observation(seen, None)), speed)
        if not self.exam.tasks:
            return tried
        return tried.with_tasks(self.exam.observed(ours.scores, self.truth.scores))


def _against_16_bits(tried: Sequence[Tried]) -> list[Tried]:
    plain = (t.speed for t in tried if not t.trying.prediction.kv_cache_dtype.is_quantised)
    base = next(plain, None)
    return [replace(t, speed=t.speed.against(base)) if t.speed and base else t for t in tried]
