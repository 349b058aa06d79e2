"""The edits that a layer's weights can take in, as functions of what the fit learns.

Mixing two channels is exact only if RoPE turns them alike. So each learned entry is damped by the
angle by which its channels drift apart over the context, and the fit moves first where it does
least harm.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .balance import Sizes
from .bench import Bench
from .maps import HeadMap, LayerEdit
from .rope import Rope
from .sites import Target

_SQUARINGS = 5


class Change(NamedTuple):
    """Before RoPE, queries become `q @ self.q`, and keys `(k - k_mean) @ self.k`."""

    q: Tensor
    k: Tensor
    k_mean: Tensor | None = None


class Form(Protocol):
    @property
    def learned(self) -> list[Tensor]:
        """Each is by head, and starts at zero, where the edit changes nothing."""

    def change(self) -> Change: ...

    def maps(self) -> list[HeadMap]: ...


def form_for(
    bench: Bench, edit: LayerEdit, target: Target, rope: Rope, reach: int, sizes: Sizes
) -> Form:
    """For the layer with `edit` in it, whose queries see keys up to `reach` positions back."""
    (heads, dim), device = sizes.k.shape, sizes.k.device

    def learned(*shape: int, if_: bool = True) -> Tensor:
        return torch.zeros(shape, device=device, requires_grad=if_)

    least = bench.rounding.least_mixing
    mixing = _Mixing.of(learned(heads, dim, dim), rope, reach, sizes, least)
    if target.takes_any_matrix:
        drift = reach * rope.by_channel.abs().float().to(device)
        shift = learned(heads, dim, if_=target.has_k_bias)
        return _Invertible(target, mixing, shift, sizes.k.sqrt() * (1 / (1 + drift) + least))
    weights = dict.fromkeys("qk", torch.ones(1, dim, device=device))
    for site in (site for site in target.norms if not site.is_bias):
        weights[site.kind] = site.read(bench.parameter(site.parameter, edit))
    gains = learned(len(weights["k"]), 2 * dim, if_=bool(target.norms))
    likeness = _likeness(weights["q"], weights["k"], bench.rounding.error)
    return _Orthogonal(target, mixing, likeness, weights["q"], weights["k"], gains)


@dataclass(frozen=True)
class _Mixing:
    """A small matrix for each head, in two parts that are damped apart.

    Between two pairs, one part acts as a complex factor, and drifts by the difference of their
    frequencies. The other also mirrors a pair, and drifts by their sum.
    """

    learned: Tensor
    quarter_turn: Tensor
    turning: Tensor
    mirroring: Tensor

    @staticmethod
    def of(learned: Tensor, rope: Rope, reach: int, sizes: Sizes, least: float) -> "_Mixing":
        frequencies = rope.by_channel.float().to(learned.device)
        size = (sizes.q * sizes.k) ** 0.25
        # The same step between large channels moves the scores far more.
        slowness = (size.median(1, keepdim=True).values / size).clamp(max=1).sqrt()
        turning, mirroring = (
            slowness[:, :, None] * slowness[:, None] * (1 / (1 + reach * drift.abs()) + least)
            for drift in (frequencies[:, None] - frequencies, frequencies[:, None] + frequencies)
        )
        return _Mixing(learned, rope.quarter_turn.to(learned.device), turning, mirroring)

    def matrix(self) -> Tensor:
        own, turned = self.learned, self.quarter_turn @ self.learned @ self.quarter_turn
        return ((own - turned) * self.turning + (own + turned) * self.mirroring) / math.sqrt(2)


@dataclass(frozen=True)
class _Invertible:
    """With no norm after the projections. If K has a bias, it can also lose a constant.

    That is exact where RoPE stands still, so `shift_unit` is largest in the slowest pairs.
    """

    target: Target
    mixing: _Mixing
    shift: Tensor
    shift_unit: Tensor

    @property
    def learned(self) -> list[Tensor]:
        return [x for x in (self.mixing.learned, self.shift) if x.requires_grad]

    def change(self) -> Change:
        mixing = self.mixing.matrix()
        q, k = _exponential(torch.cat([-mixing.mT, mixing])).chunk(2)
        mean = self.shift * self.shift_unit if self.shift.requires_grad else None
        return Change(q, k, mean)

    def maps(self) -> list[HeadMap]:
        parts = (x.detach().cpu() for x in self.change() if x is not None)
        return [HeadMap(self.target.projections, *parts)]


@dataclass(frozen=True)
class _Orthogonal:
    """A norm lets through only a matrix that keeps a head's length. Its weights can change too.

    A rotation is harmless only between channels that the norms weigh alike, as `likeness` says.
    """

    target: Target
    mixing: _Mixing
    likeness: Tensor
    q_weights: Tensor
    k_weights: Tensor
    log_gains: Tensor

    @property
    def learned(self) -> list[Tensor]:
        return [x for x in (self.mixing.learned, self.log_gains) if x.requires_grad]

    def change(self) -> Change:
        """Each matrix takes a norm's weights off, rotates, and puts the new ones on."""
        rotation, (q_gains, k_gains) = self._rotation(), self._gains()

        def matrices(weights: Tensor, gains: Tensor) -> Tensor:
            heads = max(len(weights), len(rotation))
            turned, gains = (x.repeat_interleave(heads // len(x), 0) for x in (rotation, gains))
            undone = (1 / weights.where(weights != 0, 1))[..., None]
            return undone * turned * (weights * gains)[:, None]

        return Change(matrices(self.q_weights, q_gains), matrices(self.k_weights, k_gains))

    def maps(self) -> list[HeadMap]:
        rotation = self._rotation().detach().cpu()
        gains = (torch.diag_embed(x.detach().cpu()) for x in self._gains())
        return [
            HeadMap(self.target.projections, rotation, rotation),
            HeadMap(self.target.norms, *gains),
        ]

    def _rotation(self) -> Tensor:
        mixing = self.mixing.matrix()
        return _exponential((mixing - mixing.mT) * self.likeness / 2)

    def _gains(self) -> tuple[Tensor, Tensor]:
        """Q's and K's. A gain that Q does not undo changes scores, so it moves slowly."""
        shared, alone = self.log_gains.chunk(2, 1)
        shared = (shared + shared @ self.mixing.quarter_turn.abs()) / 2  # the same for a pair
        return (-shared).exp(), (shared + alone / 20).exp()


def _exponential(matrices: Tensor) -> Tensor:
    """exp(-A) undoes exp(A), which is a rotation if A is skew. torch's own waits for the GPU."""
    small = matrices.double() / 2**_SQUARINGS
    power = torch.baddbmm(small, small, small, alpha=0.5)  # each is less the identity
    for _ in range(_SQUARINGS):
        power = torch.baddbmm(power, power, power, beta=2)
    return power.float() + torch.eye(matrices.shape[1], device=matrices.device)


def _likeness(q_weights: Tensor, k_weights: Tensor, error: float) -> Tensor:
    """[heads or 1, d, d]: a half where two channels' weights differ by the rounding's `error`."""
    product = q_weights.unflatten(0, (len(k_weights), -1)).mean(1) * k_weights
    ours, theirs = product[:, :, None], product[:, None]
    tolerance = error * (ours * theirs).abs().sqrt()
    return torch.div(tolerance, tolerance + (ours - theirs).abs() + 1e-30)
