"""The matrices that a layer's weights can take in, as functions of what the fit learns.

Mixing two channels is exact only if RoPE turns them alike. So each learned entry is damped by the
angle by which its channels drift apart over the context, and the fit moves first where it does
least harm.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from .maps import HeadMap
from .rope import Rope
from .sites import Target


class Form(Protocol):
    @property
    def learned(self) -> list[Tensor]: ...

    def matrices(self) -> tuple[Tensor, Tensor]:
        """What Q and K are multiplied by, before RoPE. They start out exact."""

    def maps(self) -> list[HeadMap]: ...


def form_for(
    target: Target, rope: Rope, context: int, module: nn.Module, q_size: Tensor, k_size: Tensor
) -> Form:
    """The sizes are each channel's mean square before RoPE, [kv_heads, head_dim]."""
    (heads, dim), device = k_size.shape, k_size.device
    gaps = (rope.by_channel[:, None] - rope.by_channel).abs().float().to(device)
    mixing = torch.zeros(heads, dim, dim, device=device, requires_grad=True)
    nearness = 1 / (1 + context * gaps)
    if target.takes_any_matrix:
        q_size, k_size = (_by_pair(size, target.pairs) + 1e-12 for size in (q_size, k_size))
        return _Invertible(target, mixing, nearness, ((q_size / k_size) ** 0.25).clamp(1 / 16, 16))
    weights = {"q": torch.ones(1, dim, device=device), "k": torch.ones(1, dim, device=device)}
    for site in (site for site in target.norms if not site.is_bias):
        weights[site.kind] = site.read(module.get_parameter(site.parameter).float())
    gains = torch.zeros_like(weights["k"], requires_grad=bool(target.norms))
    return _Orthogonal(target, mixing, nearness, weights["q"], weights["k"], gains)


@dataclass(frozen=True)
class _Invertible:
    """With no norm after the projections. `gains` first make each pair as large in Q as in K."""

    target: Target
    mixing: Tensor
    nearness: Tensor
    gains: Tensor

    @property
    def learned(self) -> list[Tensor]:
        return [self.mixing]

    def matrices(self) -> tuple[Tensor, Tensor]:
        identity = torch.eye(len(self.nearness), device=self.nearness.device)
        k = self.gains[..., None] * (identity + self.mixing * self.nearness)
        return torch.linalg.inv_ex(k).inverse.mT, k

    def maps(self) -> list[HeadMap]:
        return [HeadMap(self.target.projections, *(m.detach().cpu() for m in self.matrices()))]


@dataclass(frozen=True)
class _Orthogonal:
    """A norm lets through only a matrix that keeps a head's length. Its weights can change too.

    Only the product of Q's and K's weights reaches a score, so new gains on K's are enough.
    """

    target: Target
    mixing: Tensor
    nearness: Tensor
    q_weights: Tensor
    k_weights: Tensor
    log_gains: Tensor

    @property
    def learned(self) -> list[Tensor]:
        return [x for x in (self.mixing, self.log_gains) if x.requires_grad]

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Each takes a norm's weights off, rotates, and puts the new ones on."""
        rotation, heads = self._rotation(), len(self.q_weights)
        rotations = rotation.repeat_interleave(max(1, heads // len(rotation)), 0), rotation
        new = self.q_weights, self.k_weights * self._gains()
        q, k = (
            (1 / old.where(old != 0, 1))[..., None] * turned * weights[:, None]
            for old, turned, weights in zip(
                (self.q_weights, self.k_weights), rotations, new, strict=True
            )
        )
        return q, k

    def maps(self) -> list[HeadMap]:
        rotation, gains = self._rotation().detach().cpu(), self._gains().detach().cpu()
        k_norms = tuple(site for site in self.target.norms if site.kind == "k")
        scaling = torch.diag_embed(gains)
        return [
            HeadMap(self.target.projections, rotation, rotation),
            HeadMap(k_norms, scaling, scaling),
        ]

    def _rotation(self) -> Tensor:
        """Cayley's: (I - S)^-1 (I + S) is orthogonal for any skew S."""
        skew = (self.mixing - self.mixing.mT) * self.nearness / 4
        identity = torch.eye(len(self.nearness), device=skew.device)
        rotation: Tensor = torch.linalg.inv_ex(identity - skew).inverse @ (identity + skew)
        return rotation

    def _gains(self) -> Tensor:
        return (self.log_gains / 20).exp()  # a gain alone changes scores, so it moves slowly


def _by_pair(sizes: Tensor, pairs: Tensor) -> Tensor:
    """Each channel gets its pair's sum."""
    pairs, sums = pairs.to(sizes.device), torch.empty_like(sizes)
    sums[:, pairs] = sizes[:, pairs].sum(1, keepdim=True)
    return sums
