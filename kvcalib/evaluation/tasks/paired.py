"""Compare two runs of the same questions: the change in a score, its noise, and what that shows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from kvcalib.evaluation.figures import RISK, student_t
from kvcalib.results import Outcome, TaskResult, TaskScore

_MOST_FOLDS = 64

Interval = tuple[float, float]


@dataclass(frozen=True)
class Marks:
    """One run's `items`, one for each question, and how they `aggregate` to a score.

    Questions in the same one of `rows` are not independent. A 16-bit score of `floor` or less
    shows a model that cannot do the task.
    """

    name: str
    metric: str
    items: Sequence[Any]
    aggregate: Callable[[list[Any]], float] = fmean
    higher_is_better: bool = True
    rows: Sequence[int] | None = None
    floor: float | None = None
    length: int | None = None
    depth: str | None = None

    def score(self, chosen: Sequence[int] | None = None) -> float:
        items = list(self.items) if chosen is None else [self.items[n] for n in chosen]
        try:
            return float(self.aggregate(items))
        except OverflowError:  # the perplexity of a ruined model
            return math.inf


def compared(
    ours: Sequence[Marks], reference: Sequence[Marks], margin: float, engine: str, observed: bool
) -> TaskResult:
    """The first marks are the whole task's, and the others its parts'."""
    whole, *parts = (_Change.of(*pair, margin) for pair in zip(ours, reference, strict=True))
    scores = tuple(part.summary(among=len(parts)) for part in parts)
    return TaskResult(**vars(whole.summary()), engine=engine, observed=observed, parts=scores)


@dataclass(frozen=True)
class _Change:
    """`error` is the standard error of `_difference`, from this many `folds` of the questions."""

    marks: Marks
    score: float
    reference: float
    margin: float
    error: float
    folds: int

    @staticmethod
    def of(ours: Marks, reference: Marks, margin: float) -> "_Change":
        """By the jackknife, which suits any metric: leave out one fold of the rows at a time."""
        count, before = len(ours.items), reference.score()
        rows = np.unique(ours.rows or range(count), return_inverse=True)[1]
        folds = min(int(rows.max()) + 1, _MOST_FOLDS)
        unit, variance = max(1.0, abs(before)) if math.isfinite(before) else 1.0, math.nan
        if folds > 1:
            rests = (np.flatnonzero(rows % folds != fold).tolist() for fold in range(folds))
            changes = [_difference(ours, ours.score(r), reference.score(r)) for r in rests]
            with np.errstate(all="ignore"):
                variance = (folds - 1) * float(np.var(changes))
        if ours.higher_is_better:
            # As if one more answer were lost and one gained: agreement on a few proves little.
            variance += 2 * (unit / count) ** 2
        return _Change(ours, ours.score(), before, margin * unit, math.sqrt(variance), folds)

    def summary(self, among: int | None = None) -> TaskScore:
        marks = self.marks
        return TaskScore(
            name=marks.name,
            metric=marks.metric,
            questions=len(marks.items),
            score=self.score,
            reference_score=self.reference,
            interval=self._interval(RISK),
            higher_is_better=marks.higher_is_better,
            margin=self.margin,
            outcome=self._outcome(among),
            length=marks.length,
            depth=marks.depth,
        )

    def _outcome(self, among: int | None) -> Outcome:
        """A part is one `among` so many, which share the risk: or chance would fail one of them."""
        if not math.isfinite(self.reference):
            return "unable"
        drop = (self.reference - self.score) * (1 if self.marks.higher_is_better else -1)
        beyond_noise = self._drops(RISK / (among or 1))[0] > 0
        if not math.isfinite(drop) or (drop > self.margin and beyond_noise):
            return "dropped"
        if self.marks.floor is not None and self.reference <= self.marks.floor:
            return "unable"
        least, most = self._drops(RISK)
        if among:  # a part is seldom large enough to rule a drop out
            return "unclear" if least > self.margin else "noisy" if drop > self.margin else "held"
        return "unclear" if most - max(drop, 0) > self.margin or drop > self.margin else "held"

    def _drops(self, risk: float) -> Interval:
        """The least and the most that the score may really have lost."""
        low, high = self._interval(risk) or (-math.inf, math.inf)
        return (-high, -low) if self.marks.higher_is_better else (low, high)

    def _interval(self, risk: float) -> Interval | None:
        if not math.isfinite(self.error):
            return None
        noise = student_t(risk, self.folds - 1) * self.error
        if _is_ratio(self.marks):
            factor = math.exp(min(noise, 700))
            return self.score / factor - self.reference, self.score * factor - self.reference
        change, most = self.score - self.reference, 1.0 if _is_share(self.marks) else math.inf
        return max(change - noise, -most), min(change + noise, most)


def _is_share(marks: Marks) -> bool:
    """Such as an accuracy, which cannot change by more than 1."""
    return all(isinstance(item, Real) and 0 <= float(item) <= 1 for item in marks.items)


def _is_ratio(marks: Marks) -> bool:
    """A perplexity's noise multiplies it."""
    return "perplexity" in marks.metric and not marks.higher_is_better


def _difference(marks: Marks, score: float, reference: float) -> float:
    if _is_ratio(marks):
        return math.log(score) - math.log(reference) if min(score, reference) > 0 else math.nan
    return score - reference
