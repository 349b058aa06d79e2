"""Exact edits that make Q and K equally large, channel by channel.

A pair of K may take any gain if Q's takes the inverse. That is most of what a cache with one scale
for many channels needs, and it leaves a norm's weights where their dtype holds them well.

Channels that RoPE does not turn allow more. A constant added to every key adds one number to all
of a query's scores, which the softmax ignores, so K's mean can leave its bias. And K may take any
matrix if Q takes its inverse transpose. The one chosen gives both the same second moments, spread
evenly over the channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcalib.attention.call import Variant
from kvcalib.calibration.sensitivity import Sensitivity
from kvcalib.runtime.attention import Cached

from .maps import HeadMap
from .rope import Rope
from .sites import Target

# Added to every direction's second moment, as a share of the mean. It bounds the matrix.
_RIDGE = 1e-5
_LARGEST_GAIN = 16


@dataclass(frozen=True)
class Sizes:
    """The mean square of the pair that each channel is in, [kv_heads, head_dim]."""

    q: Tensor
    k: Tensor

    @staticmethod
    def of(rows: Sequence[Cached], rope: Rope) -> "Sizes":
        tokens, partner = sum(len(row.k) for row in rows), rope.quarter_turn.abs()
        q, k = (
            torch.stack([getattr(row, x).float().square().sum(0) for row in rows]).sum(0) / tokens
            for x in "qk"
        )
        q = q.unflatten(0, (len(k), -1)).mean(1)
        return Sizes(*(x + x @ partner.to(x.device) + 1e-12 for x in (q, k)))


def equalise(target: Target, sizes: Sizes) -> HeadMap:
    q, k = (x.cpu()[:, target.pairs[0]] for x in (sizes.q, sizes.k))
    ratios = (q.sum(0) / k.sum(0)).expand_as(k) if target.shared else q / k
    return target.multiplying((ratios**0.25).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN) + 0j)


def balance(
    target: Target, rope: Rope, samples: Sequence[Sensitivity], variant: Variant
) -> HeadMap:
    still = (rope.by_channel == 0).nonzero().flatten()
    # A token counts as much as an error in its scores reaches the layer's output.
    weights = [sample.by_score.float().square() for sample in samples]
    q, k = (torch.cat([getattr(s, x)[..., still] for s in samples], 1).double() for x in "qk")
    by_query, by_key = (_shares(torch.cat([w.sum(axis) for w in weights], 1)) for axis in (2, 1))

    # A softcap or a sink would notice the constant.
    centres = target.has_k_bias and variant.softcap is None and variant.sinks is None
    mean = (by_key * k).sum(1, keepdim=True) * centres
    matrix = _balancing(_moments(k - mean, by_key), _moments(q, by_query))

    heads, dim = len(k), len(rope.by_channel)
    whole, k_mean = torch.eye(dim).double().repeat(heads, 1, 1), torch.zeros(heads, dim)
    whole[:, still[:, None], still] = matrix
    k_mean[:, still] = mean[:, 0].float().cpu()
    return HeadMap(target.projections, whole.inverse().mT.float(), whole.float(), k_mean)


def _shares(weights: Tensor) -> Tensor:
    weights = weights.double() + 1e-100
    return (weights / weights.sum(1, keepdim=True))[..., None]


def _moments(x: Tensor, shares: Tensor) -> Tensor:
    moments = ((x * shares).mT @ x).cpu()
    size = moments.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return moments + (_RIDGE * size + 1e-30) * torch.eye(x.shape[2])


def _balancing(of_k: Tensor, of_q: Tensor) -> Tensor:
    """A, such that K @ A and Q @ inv(A).T have equal second moments with an even diagonal."""
    root = torch.linalg.cholesky(of_q)
    values, vectors = torch.linalg.eigh(root.mT @ of_k @ root)
    # Both moments are now diagonal. A Hartley matrix gives every channel a like share of each.
    waves = torch.fft.fft(torch.eye(of_k.shape[1]).double(), norm="ortho")
    matrix: Tensor = root @ vectors * values[:, None] ** -0.25 @ (waves.real - waves.imag)
    return matrix
