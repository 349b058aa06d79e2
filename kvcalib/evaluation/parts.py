"""The KL of parts of the text, which a mean could hide: bands of positions, and kinds of text.

A small part's mean is noisy, and a fault keeps to no grid of bands. So each token scores its KL's
excess over the limit, and a part fails when its tokens' excess adds up to more than chance gives.
docs/verify.md has the measurements behind the constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise

import torch
from torch import Tensor

from kvcalib.results import KindQuality, PositionQuality

from .cache import PhaseCaches
from .interval import confidence_interval
from .scores import UNQUANTISED, Scores, mean

# All are multiples of the limit. The cap keeps a few odd tokens from failing a part, and the
# allowance keeps one hard passage from doing so.
MOST_KL_A_TOKEN = 10
ALLOWANCE = 1.25
MOST_EXCESS = 80

# Positions are reported in bands: the first 256, and then each doubling.
_BAND_EDGES = (0, *(256 << doubling for doubling in range(20)))
_MOST_BAD_BANDS = 3


@dataclass(frozen=True)
class Parts:
    """One launch's KL, cut up. Each phase has every token's KL, and which tokens it counts."""

    scores: Scores
    phases: Sequence[tuple[Tensor, Tensor]]

    @staticmethod
    def of(scores: Scores, launch: PhaseCaches) -> "Parts":
        return Parts(scores, [(scores[cache].kl, scores.counted(cache)) for cache in launch.phases])

    def figures(self, inside: Tensor | None = None) -> tuple[int, float, float]:
        """The number of these tokens, and their KL in prefill and in decode."""
        inside = torch.ones(self.scores.text.tokens, dtype=torch.bool) if inside is None else inside
        prefill, decode = (mean(kl[inside & counted]) for kl, counted in self.phases)
        return int(inside.sum()), prefill, decode

    def interval(self, values: Tensor | None = None) -> tuple[float, float] | None:
        """Of the mean of a figure that each token has: by default, its KL in prefill."""
        by_row = torch.bincount(self.scores.rows, self.phases[0][0] if values is None else values)
        return confidence_interval(by_row.numpy(), self.scores.lengths.numpy())

    def bands(self) -> tuple[PositionQuality, ...]:
        longest = self.scores.text.reach
        edges = (ends for ends in pairwise(_BAND_EDGES) if ends[0] < longest)
        return tuple(self._band(start, min(end, longest)) for start, end in edges)

    def kinds(self) -> tuple[KindQuality, ...]:
        return tuple(map(self._kind, self._kinds))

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
        excess = self._excess(limit)
        return tuple(
            self._kind(kind)
            for kind, rows in self._kinds.items()
            if any(phase[rows].sum() > MOST_EXCESS * limit for phase in excess)
        )

    def meet(self, limit: float) -> bool:
        """Whether the whole text and every part of it is within this limit."""
        within = all(kl <= limit for kl in self.figures()[1:])
        return within and not self.bad_kinds(limit) and not self.bad_bands(limit)

    def lowest_limit(self, at_least: float = 0.0) -> float | None:
        """One that is met, in two digits, with a tenth to spare for another run's noise."""
        means = (*self.figures()[1:], at_least, 1e-6)
        if not all(map(math.isfinite, means)):
            return None
        lowest = next(limit for n in count() if self.meet(limit := max(means) * 1.1**n))
        return float(f"{lowest * 1.15:.2g}")

    def _excess(self, limit: float) -> list[Tensor]:
        most = MOST_KL_A_TOKEN * limit
        capped = ((kl.nan_to_num(most).clamp(max=most), counted) for kl, counted in self.phases)
        return [(kl - ALLOWANCE * limit) * counted for kl, counted in capped]

    def _excess_by_position(self, limit: float) -> list[Tensor]:
        return [torch.bincount(self.scores.positions, e) for e in self._excess(limit)]

    def _band(self, start: int, end: int) -> PositionQuality:
        inside = (start <= self.scores.positions) & (self.scores.positions < end)
        return PositionQuality(start, end, *self.figures(inside), self._kl_weights(inside))

    def _kind(self, kind: str) -> KindQuality:
        inside = self._kinds[kind]
        return KindQuality(kind, *self.figures(inside), self._kl_weights(inside))

    def _kl_weights(self, inside: Tensor) -> float | None:
        own = self.scores.truth == UNQUANTISED
        return None if own else mean(self.scores[UNQUANTISED].kl[inside])

    @cached_property
    def _kinds(self) -> dict[str, Tensor]:
        return {
            kind: torch.tensor([other == kind for other in self.scores.text.kinds])[
                self.scores.rows
            ]
            for kind in dict.fromkeys(self.scores.text.kinds)
        }


def _largest_run(values: Tensor) -> tuple[float, int, int]:
    """The largest sum of neighbours, where they start, and where they end."""
    before = torch.cat([values.new_zeros(1), values.cumsum(0)])
    lowest, starts = before.cummin(0)
    end = int((before - lowest).argmax())
    return float(before[end] - lowest[end]), int(starts[end]), end
