"""Running sums and maxima, kept on the device so that no batch waits for the host."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcalib.errors import ActivationError

from .attention import Attention

Totals = dict[Hashable, NDArray[Any]]


@dataclass
class Tally:
    sums: dict[Hashable, Tensor] = field(default_factory=dict)
    peaks: dict[Hashable, Tensor] = field(default_factory=dict)

    def add(self, key: Hashable, value: Tensor) -> None:
        self.sums[key] = self.sums.get(key, 0) + value.double()

    def note_ranges(self, attention: Attention, per_head: bool = False) -> None:
        """Keep the true maxima of |Q|, |K| and |V|, [3, 1 or kv_heads], under ("amax", layer).

        NaN stays NaN.
        """
        cached, key = attention.cached, ("amax", attention.layer)
        # MLA caches one vector under one scale, so V's range is K's.
        tensors = (cached.q, cached.k, cached.k if attention.latent else cached.v)
        if per_head:
            by_head = (x.abs().amax(0).reshape(cached.k.shape[1], -1).amax(1) for x in tensors)
            amax = torch.stack(list(by_head)).double()
        else:
            extremes = torch.stack([extreme for x in tensors for extreme in x.aminmax()])
            amax = extremes.abs().view(3, 2).amax(1, keepdim=True).double()
        self.peaks[key] = torch.maximum(self.peaks.get(key, amax), amax)

    def check_finite(self, layer: int) -> None:
        peaks = self.peaks.get(("amax", layer))
        for name, amax in zip("QKV", () if peaks is None else peaks.amax(1).tolist(), strict=False):
            if not math.isfinite(amax):
                raise ActivationError(
                    f"{name} in layer {layer} holds {amax}, with no fp8 in use.",
                    "Check the weights up to that layer. For a float16 model, try --dtype float32.",
                )

    def on_host(self) -> "Tally":
        return Tally(*({key: x.cpu() for key, x in d.items()} for d in (self.sums, self.peaks)))


def combine(tallies: Iterable[Tally]) -> Totals:
    """Reduce the ranks' tallies."""
    totals: Totals = {}
    for tally in tallies:
        for values, reduce in ((tally.sums, np.add), (tally.peaks, np.maximum)):
            for key, value in values.items():
                totals[key] = reduce(totals[key], value.numpy()) if key in totals else value.numpy()
    return totals
