"""Complex factors on a layer's rotary pairs, and how they are folded into its parameters."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Site:
    """A parameter of the attention module that holds Q's or K's channels.

    `channels` [heads, head_dim] indexes its `axis`. It multiplies by its value plus `offset`.
    """

    parameter: str
    kind: Literal["q", "k"]
    channels: Tensor
    axis: int = 0
    offset: float = 0.0


@dataclass(frozen=True)
class Target:
    """Where a layer takes factors, and whether those may have `gains` and `angles`.

    `pairs` is [2, head_dim / 2]. With `shared`, all heads must take the same factors.
    """

    sites: tuple[Site, ...]
    pairs: Tensor
    gains: bool
    angles: bool
    shared: bool = False


@dataclass(frozen=True)
class PairEdit:
    """One layer's edit. `k_factors` is complex, [kv_heads, pairs]."""

    target: Target
    k_factors: Tensor
    # An angle can put a pair's whole length on one axis, and a gain adds as much again.
    growth: float = 2.0

    @property
    def parameters(self) -> list[str]:
        return [site.parameter for site in self.target.sites]

    def to_bytes(self) -> bytes:
        return self.k_factors.numpy().tobytes()

    def factors(self, kind: str, heads: int) -> Tensor:
        factors = self.k_factors if kind == "k" else 1 / self.k_factors.conj()
        return factors.repeat_interleave(max(1, heads // len(factors)), 0)[:heads]

    def apply(self, parameter: str, value: Tensor) -> Tensor:
        """A new tensor of the same dtype, computed in float32 and rounded once."""
        out = value.to(torch.float32, copy=True)
        for site in self.target.sites:
            if site.parameter == parameter:
                view, channels = out.movedim(site.axis, -1), site.channels.to(value.device)
                factors = self.factors(site.kind, len(channels)).to(value.device)
                edited = multiply_pairs(
                    view[..., channels] + site.offset, self.target.pairs, factors
                )
                view[..., channels] = edited - site.offset
        return out.to(value.dtype)


def multiply_pairs(x: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Multiply each pair of channels by a complex factor, which broadcasts over [..., pairs]."""
    first, second = pairs.to(x.device)
    a, b, cos, sin = x[..., first], x[..., second], factors.real, factors.imag
    halves = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return halves[..., torch.cat([first, second]).argsort()]
