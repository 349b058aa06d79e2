"""Split the server's tokens into parts, and give each part its gap and its limit."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby
from operator import attrgetter
from statistics import fmean

from kvcalib.evaluation.generations import SEQUENCES
from kvcalib.results import ServerGap

from .ask import DEPTHS, FEWEST_CUTS, Kind, bands
from .distances import Distance, Token

FEWEST_RECALLED = 4
_STRETCH_CUTS = (24, 48, 96)
_STRETCH_STEPS = (96, 256)  # longer, since neighbouring steps err together
_CONTINUED = (Kind.SHORT, Kind.LONG, Kind.SHARED_PREFIX)

_Part = tuple[str, Sequence[Token]]  # with its name


class Measure(StrEnum):
    LOGPROBS = "log-probabilities"
    KL = "KL"
    TYPICAL_KL = "typical KL"
    CHOICE = "choice"
    RECALL = "recall"


@dataclass(frozen=True)
class _Rule:
    """The limit is `factor` times our own path's gap, plus `slack`, plus `luck` over the tokens.

    The slack is for a server's 16-bit arithmetic, which differs from ours even without fp8. Sound
    fp8 too is far off on a rare token: hence `luck`, and no token counts for more than `clip`. The
    `ceiling` leaves no excuse where a checkpoint is so bad that our own path gives noise too.
    """

    field: str  # of a Distance
    factor: float
    slack: float
    luck: float
    ceiling: float
    clip: float
    power: float = 1.0

    def mean(self, distances: Iterable[Distance]) -> float:
        values = (min(getattr(distance, self.field), self.clip) for distance in distances)
        return float(fmean(value**self.power for value in values) ** (1 / self.power))

    def limit(self, own_gap: float, tokens: int) -> float:
        return min(self.ceiling, self.factor * own_gap + self.slack + self.luck / tokens)


# docs/verify.md explains these, and `python -m benchmarks.live` tests them.
_RULES = {
    Measure.LOGPROBS: _Rule("logprob", factor=3, slack=0.05, luck=1, ceiling=0.5, clip=3),
    Measure.KL: _Rule("kl", factor=1.75, slack=0.01, luck=1, ceiling=0.25, clip=0.5),
    Measure.TYPICAL_KL: _Rule("kl", 1.75, slack=0.004, luck=0.3, ceiling=0.25, clip=0.5, power=0.5),
    Measure.CHOICE: _Rule("choice", factor=3, slack=0.05, luck=4, ceiling=1, clip=3),
    Measure.RECALL: _Rule("kl", factor=3, slack=0.3, luck=3, ceiling=2, clip=5),
}


def measure_gaps(tokens: Sequence[Token]) -> list[ServerGap]:
    length = max(len(t.question.prompt) + t.question.new_tokens for t in tokens)
    # Random passages are noisier than text, and are judged only by whether they are recalled.
    generated = [token for token in tokens if token.question.kind is Kind.GENERATION]
    text = [t for t in tokens if t.question.kind not in (Kind.RECALL, Kind.GENERATION)]
    phases = {
        "first tokens": [token for token in text if token.step == 0],
        "later tokens": [token for token in text if token.step > 0],
    }
    gaps = [
        _gap(kind.value, Measure.LOGPROBS, [t for t in text if t.question.kind is kind], text)
        for kind in _CONTINUED
    ]
    for name, phase in phases.items():
        gaps += [_gap(name, measure, phase, phase) for measure in (Measure.KL, Measure.CHOICE)]
        gaps += _in_bands(name, phase, length)
    first = phases["first tokens"]
    gaps += _worst(_stretches("first tokens", first, _STRETCH_CUTS), Measure.TYPICAL_KL, first)
    return [*gaps, *_recall(tokens), *_in_generations(generated)]


def _in_generations(generated: Sequence[Token]) -> list[ServerGap]:
    """A fault may start at any step, in all sequences or in one."""
    name = Kind.GENERATION.value
    parts = list(_stretches(name, generated, [SEQUENCES * size for size in _STRETCH_STEPS]))
    for number, (_, steps) in enumerate(groupby(generated, attrgetter("question")), 1):
        sequence = list(steps)
        sizes = {min(size, len(sequence)) for size in _STRETCH_STEPS}
        parts += _stretches(f"long generation {number} of {SEQUENCES}", sequence, sizes)
    return [
        _gap(name, Measure.KL, generated, generated),
        *_worst(parts, Measure.KL, generated),
        *_worst(parts, Measure.TYPICAL_KL, generated),
    ]


def _in_bands(name: str, phase: Sequence[Token], length: int) -> list[ServerGap]:
    inside = ((band, [t for t in phase if t.position in band]) for band in bands(length))
    parts = [
        (_at(name, band[0], band[-1]), part)
        for band, part in inside
        if FEWEST_CUTS <= len(part) < len(phase)
    ]
    few = [(name, part) for name, part in parts if len(part) < min(_STRETCH_CUTS)]
    return [
        *_gaps(parts, Measure.KL, phase),
        *_worst(parts, Measure.CHOICE, phase),
        *_worst(few, Measure.TYPICAL_KL, phase),  # a far band, whose mean KL is too noisy to tell
    ]


def _stretches(name: str, tokens: Sequence[Token], sizes: Iterable[int]) -> Iterator[_Part]:
    """A fault may be narrower than a band, or lie across two."""
    ordered = sorted(tokens, key=attrgetter("position"))
    for size in sizes:
        for start in range(len(ordered) - size, -1, -size // 4):
            part = ordered[start : start + size]
            yield _at(name, part[0].position, part[-1].position), part


def _worst(parts: Iterable[_Part], measure: Measure, whole: Sequence[Token]) -> list[ServerGap]:
    return heapq.nlargest(1, _gaps(parts, measure, whole), key=share_of_limit)


def share_of_limit(gap: ServerGap) -> float:
    return math.inf if math.isnan(gap.gap) else gap.gap / gap.limit


def _at(name: str, first: int, last: int) -> str:
    return f"{name} at {first:,}-{last:,}"


def _recall(tokens: Sequence[Token]) -> Iterator[ServerGap]:
    recalled = [(t, t.question.passage.depth) for t in tokens if t.question.passage and t.recalled]
    for depth in DEPTHS:
        part = [token for token, its_depth in recalled if its_depth == depth]
        if len(part) >= FEWEST_RECALLED:
            yield _gap(depth, Measure.RECALL, part, [token for token, _ in recalled])


def _gap(name: str, measure: Measure, part: Sequence[Token], whole: Sequence[Token]) -> ServerGap:
    return next(_gaps([(name, part)], measure, whole))


def _gaps(parts: Iterable[_Part], measure: Measure, whole: Sequence[Token]) -> Iterator[ServerGap]:
    rule = _RULES[measure]
    # A few dozen tokens can give a small own gap by luck, so that of the whole is its floor.
    usual = rule.mean(token.own for token in whole)
    for name, part in parts:
        gap, own_gap = rule.mean(t.server for t in part), rule.mean(t.own for t in part)
        limit = rule.limit(max(own_gap, usual), len(part))
        longest = max(len(token.question.prompt) for token in part)
        yield ServerGap(name, longest, len(part), gap, own_gap, limit, measure.value)
