"""A task's score with the cache, beside its score with a 16-bit one."""

import math
from dataclasses import dataclass
from typing import Literal

# dropped  the score fell by more than both the noise and the margin
# unable   the 16-bit model cannot do it either, so it tells nothing
# unclear  there are too few questions to tell
# noisy    of a part only: it fell by more than the margin, but chance could explain that
# held     it fell by no more than the margin
Outcome = Literal["dropped", "unable", "unclear", "noisy", "held"]


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """`interval` is the 95% one of `score - reference_score`, and `margin` is in the same unit.

    In retrieval, a part has the `length` of its rows, or the `depth` of its keys, or both.
    """

    name: str
    metric: str
    questions: int
    score: float
    reference_score: float
    interval: tuple[float, float] | None
    higher_is_better: bool
    margin: float
    outcome: Outcome
    length: int | None = None
    depth: str | None = None

    @property
    def share_lost(self) -> float:
        """The change for the worse, as --task-margin counts it."""
        change = (self.score - self.reference_score) / max(1.0, abs(self.reference_score))
        return math.inf if math.isnan(change) else -change if self.higher_is_better else change

    @property
    def is_band(self) -> bool:
        """One length at all depths, or one depth at all lengths."""
        return (self.length is None) != (self.depth is None)

    @property
    def is_cell(self) -> bool:
        """One depth at one length."""
        return self.length is not None and self.depth is not None


@dataclass(frozen=True, kw_only=True)
class TaskResult(TaskScore):
    """The whole task by its first metric. `parts` are its other metrics, subtasks, lengths and
    depths. It was `observed` in the engine under --run, and otherwise run on kvcalib's own path.
    """

    engine: str
    observed: bool
    parts: tuple[TaskScore, ...] = ()
