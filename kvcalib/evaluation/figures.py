"""The KL of parts of the text, which a mean could hide: bands of positions, and kinds of text.

A small part's mean is noisy, and a fault keeps to no grid of bands. So each token scores its KL's
excess over the limit, and a part fails when its tokens' excess adds up to more than chance gives.
docs/verify.md explains the constants, and `python -m benchmarks.faults` tests them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

from kvcalib.data.held_out import HeldOut
from kvcalib.data.novelty import repeated_starts
from kvcalib.results import KindQuality, Limits, PositionQuality

# All are multiples of the limit. The cap keeps a few odd tokens from failing a part, and the
# allowance keeps one hard passage from doing so.
MOST_KL_A_TOKEN = 10
ALLOWANCE = 1.25
MOST_EXCESS = 80

SPARE = 1.15  # in a limit that is suggested, for another run's noise

# Positions are reported in bands: the first 256, and then each doubling.
_BAND_EDGES = (0, *(256 << doubling for doubling in range(20)))
_MOST_BAD_BANDS = 3
_MOST_PERPLEXITY = 1000.0
_TOKENS_A_DRAW = 2048  # for an interval, a longer row counts as several
RISK = 0.05  # that an interval misses the truth


@dataclass(frozen=True)
class Tokens:
    """The text's tokens, with the rows end to end. Every tensor of figures is in this order."""

    text: HeldOut

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(row) for row in self.text.rows])

    @cached_property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def offsets(self) -> Tensor:
        """Each token's place in its row."""
        return torch.arange(len(self.rows)) - self._starts[self.rows]

    @cached_property
    def positions(self) -> Tensor:
        """And where the model is told that it stands."""
        return torch.from_numpy(np.concatenate(self.text.places)).long()

    @cached_property
    def next_ids(self) -> Tensor:
        """Those of tokens that are not `followed` mean nothing."""
        return torch.from_numpy(np.concatenate(self.text.rows)).long().roll(-1)

    @cached_property
    def followed(self) -> Tensor:
        """The tokens whose next one tells a perplexity: not a row's last, nor one after a jump."""
        return (self.offsets < self.lengths[self.rows] - 1) & (self.offsets == self.positions)

    @cached_property
    def is_evidence(self) -> Tensor:
        """Not a start that rows share, nor position 0, which reads no other token's cache."""
        repeated = torch.tensor(repeated_starts(self.text.rows))[self.rows]
        is_repeat = (self.offsets < repeated) & (self.offsets == self.positions)
        return (self.positions > 0) & ~is_repeat

    @cached_property
    def kinds(self) -> dict[str, Tensor]:
        """Which tokens are of each kind of text."""
        masks: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(len(self.rows), dtype=torch.bool)
        )
        for row, (first, spans) in enumerate(zip(self._starts, self.text.spans, strict=True)):
            for start, end, kind in spans:
                masks[kind][first + start : first + min(end, len(self.text.rows[row]))] = True
        return {kind: mask for kind, mask in masks.items() if mask.any()}

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def index_of(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return self._starts[rows] + offsets

    def max_perplexity(self) -> float:
        """Any language model beats guessing each token by how often it comes in the text.

        In a short text, most tokens come once and that guess is far too good.
        """
        ids = self.next_ids[self.followed]
        if not len(ids) or self.text.distinct_tokens < Limits.distinct_tokens:
            return _MOST_PERPLEXITY
        shares = ids.unique(return_counts=True)[1] / len(ids)
        return min(_MOST_PERPLEXITY, 2 * float(torch.special.entr(shares).sum().exp()))


@dataclass(frozen=True)
class Parts:
    """One launch's KL, cut up. Each phase has every token's KL, and which tokens it counts.

    `weights` is each token's KL with a 16-bit cache, where that is measured from another model.
    """

    tokens: Tokens
    phases: Sequence[tuple[Tensor, Tensor]]
    weights: Tensor | None = None

    def figures(self, inside: Tensor | None = None) -> tuple[int, float, float]:
        """The number of these tokens, and their KL in prefill and in decode."""
        inside = torch.ones(self.tokens.text.tokens, dtype=torch.bool) if inside is None else inside
        prefill, decode = (mean(kl[inside & counted]) for kl, counted in self.phases)
        return int(inside.sum()), prefill, decode

    def interval(self, values: Tensor | None = None) -> tuple[float, float] | None:
        """Of the mean of a figure that each token has: by default, its KL in prefill."""
        draws = (self.tokens.offsets % _TOKENS_A_DRAW == 0).cumsum(0) - 1
        sums = torch.bincount(draws, self.phases[0][0] if values is None else values)
        return confidence_interval(sums.numpy(), torch.bincount(draws).numpy())

    def bands(self) -> tuple[PositionQuality, ...]:
        longest = self.tokens.text.reach
        edges = (ends for ends in pairwise(_BAND_EDGES) if ends[0] < longest)
        return tuple(self._band(start, min(end, longest)) for start, end in edges)

    def kinds(self) -> tuple[KindQuality, ...]:
        return tuple(map(self._kind, self.tokens.kinds))

    def bad_bands(self, limit: float) -> tuple[PositionQuality, ...]:
        """The runs of positions with the most excess, in either phase."""
        by_position = self._excess_by_position(limit)
        bands: list[PositionQuality] = []
        while len(bands) < _MOST_BAD_BANDS:
            excess, start, end = max(map(_largest_run, by_position))
            if not excess > MOST_EXCESS * limit:
                break
            bands.append(self._band(start, end))
            for phase in by_position:  # so that no later run holds or crosses this one
                phase[start:end] = -excess
        return tuple(sorted(bands, key=lambda band: band.start))

    def bad_kinds(self, limit: float) -> tuple[KindQuality, ...]:
        """A kind with enough tokens for a verdict of its own is judged by its plain mean too."""
        excess = self._excess(limit)

        def is_bad(kind: KindQuality) -> bool:
            inside = self.tokens.kinds[kind.kind]
            if kind.tokens >= Limits.distinct_tokens and not kind.kl <= ALLOWANCE * limit:
                return True
            return any(phase[inside].sum() > MOST_EXCESS * limit for phase in excess)

        return tuple(filter(is_bad, self.kinds()))

    def meet(self, limit: float) -> bool:
        """Whether the whole text and every part of it is within this limit."""
        within = all(kl <= limit for kl in self.figures()[1:])
        return within and not self.bad_kinds(limit) and not self.bad_bands(limit)

    def lowest_limit(self, at_least: float = 0.0) -> float | None:
        """One that is met with some to `SPARE`, in two digits."""
        means = (*self.figures()[1:], at_least, 1e-6)
        if not all(map(math.isfinite, means)):
            return None
        lowest = next(limit for n in count() if self.meet(limit := max(means) * 1.1**n))
        return float(f"{lowest * SPARE:.2g}")

    def _excess(self, limit: float) -> list[Tensor]:
        most = MOST_KL_A_TOKEN * limit
        capped = ((kl.nan_to_num(most).clamp(max=most), counted) for kl, counted in self.phases)
        return [(kl - ALLOWANCE * limit) * (own & self.tokens.is_evidence) for kl, own in capped]

    def _excess_by_position(self, limit: float) -> list[Tensor]:
        return [torch.bincount(self.tokens.positions, e) for e in self._excess(limit)]

    def _band(self, start: int, end: int) -> PositionQuality:
        inside = (start <= self.tokens.positions) & (self.tokens.positions < end)
        return PositionQuality(start, end, *self.figures(inside), self._kl_weights(inside))

    def _kind(self, kind: str) -> KindQuality:
        inside = self.tokens.kinds[kind]
        return KindQuality(kind, *self.figures(inside), self._kl_weights(inside))

    def _kl_weights(self, inside: Tensor) -> float | None:
        return None if self.weights is None else mean(self.weights[inside])


def mean(values: Tensor) -> float:
    """Zero for no tokens."""
    return float(values.sum()) / max(len(values), 1)


def _largest_run(values: Tensor) -> tuple[float, int, int]:
    """The largest sum of neighbours, where they start, and where they end."""
    before = torch.cat([values.new_zeros(1), values.cumsum(0)])
    lowest, starts = before.cummin(0)
    end = int((before - lowest).argmax())
    return float(before[end] - lowest[end]), int(starts[end]), end


def confidence_interval(sums: NDArray[Any], tokens: NDArray[Any]) -> tuple[float, float] | None:
    """The 95% interval of sum(sums) / sum(tokens), with rows as the independent draws.

    Tokens within a row are far from independent, so one row gives no interval.
    """
    rows = len(sums)
    if rows < 2:
        return None
    mean, freedom = sums.sum() / tokens.sum(), rows - 1
    spread = math.sqrt(((sums - mean * tokens) ** 2).sum() * rows / freedom) / tokens.sum()
    t = student_t(RISK, freedom)
    return float(mean - t * spread), float(mean + t * spread)


def student_t(risk: float, freedom: int) -> float:
    """The size that Student's t exceeds with this probability."""
    return float(stdtrit(freedom, 1 - risk / 2))
