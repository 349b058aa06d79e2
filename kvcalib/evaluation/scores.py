"""How far each token's prediction under an fp8 cache is from the unquantised one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.data.rows import Row
from kvcalib.errors import ActivationError
from kvcalib.runtime.forward import Logits

from .cache import Fp8Cache, is_decoded

UNQUANTISED = None  # the name of the stream whose cache is not rounded


@dataclass(frozen=True)
class Scores:
    """Each tensor has one entry for each token, with the rows end to end.

    A rank fills in its own rows and leaves the others at zero, so the ranks' scores add up.
    """

    lengths: Tensor
    kl: dict[Fp8Cache, Tensor]
    agrees: dict[Fp8Cache, Tensor]  # 1 where the likeliest token is the same

    @staticmethod
    def empty(rows: Sequence[Row], caches: Sequence[Fp8Cache]) -> "Scores":
        lengths = torch.tensor([len(row) for row in rows])

        def zeros() -> dict[Fp8Cache, Tensor]:
            return {cache: torch.zeros(int(lengths.sum()), dtype=torch.float64) for cache in caches}

        return Scores(lengths, zeros(), zeros())

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            self.lengths,
            {cache: values + other.kl[cache] for cache, values in self.kl.items()},
            {cache: values + other.agrees[cache] for cache, values in self.agrees.items()},
        )

    @cached_property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def positions(self) -> Tensor:
        return torch.arange(len(self.rows)) - self._starts[self.rows]

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def counted(self, cache: Fp8Cache) -> Tensor:
        """Which tokens this stream's KL is about: in decode, only those that were decode steps."""
        decoded = is_decoded(self.positions, self.lengths[self.rows])
        return decoded if cache.phase == "decode" else torch.ones_like(decoded)

    def record(self, rows: Tensor, logits: Logits) -> None:
        """`rows` gives the row of each token in `logits`."""
        tokens = self._starts[rows] + logits.positions
        truth = logits.streams[UNQUANTISED].float().log_softmax(-1)
        if truth.isnan().any():
            raise ActivationError(
                "The model's logits hold nan, with no fp8 in use.",
                "Check the last layer's weights. For a float16 model, try --dtype float32.",
            )
        weights, best = truth.exp(), truth.argmax(-1)
        for cache in self.kl:
            guess = logits.streams[cache].float().log_softmax(-1)
            kl = torch.where(weights > 0, weights * (truth - guess), 0).sum(-1)
            self.kl[cache][tokens] = kl.cpu().double()
            self.agrees[cache][tokens] = (guess.argmax(-1) == best).cpu().double()
