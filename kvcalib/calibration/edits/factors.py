"""A gain and an angle for each rotary pair, chosen by the error that rounding then causes.

Multiplying K's pair by a complex factor c, and Q's by 1 / conj(c), commutes with RoPE and leaves
every score as it was. It can move a large, nearly constant channel onto a finer part of fp8's grid.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.calibration.search import candidates_at_once
from kvcalib.calibration.sensitivity import Sensitivity, rounding_error

from .maps import HeadMap
from .rope import multiply_adjacent
from .sites import Target

# Rounding repeats with every doubling and every right angle, so one of each covers all.
GAINS = 24
ANGLES = 12
# A few pairs have most of the error, and only their channels are nearly constant.
_SHARE_SEARCHED = 1 / 4
# Most candidates show early that they are poor. After each of these many keys, so many are kept.
_ROUNDS = {"cpu": ((1200, 40), (5000, 8)), "cuda": ((5000, 48), (16000, 12))}


def choose_factors(target: Target, samples: Sequence[Sensitivity]) -> HeadMap:
    """For scales that are powers of two. A factor of 1 is among the candidates."""
    device, heads = samples[0].k.device, len(samples[0].k)
    pairs = target.pairs.T.to(device).expand(heads, -1, 2)
    factors = torch.ones(pairs.shape[:2], dtype=torch.complex64, device=device)
    # Short rows have the most queries for their keys.
    ordered = sorted(samples, key=lambda sample: sample.k.shape[1])

    costs = [_costs(target, _of_pairs(s, pairs), factors[None])[0] for s in ordered[::2]]
    searched = math.ceil(pairs.shape[1] * _SHARE_SEARCHED)
    costliest = torch.stack(costs).sum(0).argsort(descending=True, stable=True)[:, :searched]
    best = _best_factors(target, ordered, pairs.take_along_dim(costliest[..., None], 1))
    return target.multiplying(factors.scatter(1, costliest, best).cpu())


def _best_factors(target: Target, samples: Sequence[Sensitivity], pairs: Tensor) -> Tensor:
    gains = 2 ** (torch.arange(GAINS) / GAINS - 0.5) if target.gains else torch.ones(1)
    angles = torch.arange(ANGLES if target.angles else 1) * (math.pi / 2 / ANGLES)
    grid = torch.polar(*torch.cartesian_prod(gains, angles).unbind(1)).to(pairs.device)
    candidates, rounds = grid[:, None, None].expand(-1, *pairs.shape[:2]), _ROUNDS[grid.device.type]
    cost = torch.zeros(candidates.shape, device=grid.device)
    for sample, keys in zip(samples, accumulate(s.k.shape[1] for s in samples), strict=True):
        cost += _costs(target, _of_pairs(sample, pairs), candidates)
        keep = min([len(cost), *(count for after, count in rounds if keys >= after)])
        best = cost.argsort(dim=0, stable=True)[:keep]
        candidates, cost = candidates.gather(0, best), cost.gather(0, best)
    return candidates[0]


def _of_pairs(sample: Sensitivity, pairs: Tensor) -> Sensitivity:
    """Only `pairs` [kv_heads, pairs, 2], side by side, so that each views as a complex number."""
    channels = pairs.flatten(1)[:, None]
    parts = sample.q, sample.k, sample.by_query
    q, k, by_query = (x.gather(2, channels.expand(-1, x.shape[1], -1)) for x in parts)
    return replace(sample, q=q, k=k, by_query=by_query)


def _costs(target: Target, sample: Sensitivity, factors: Tensor) -> Tensor:
    """[candidates, kv_heads, pairs]. Each pair is chosen by itself: jointly gains nothing."""
    if kernel_for(factors.device) == "triton":
        from kvcalib.calibration import kernel

        costs = kernel.factor_costs(sample.q, sample.k, sample.by_score, sample.by_query, factors)
    else:
        costs = torch.cat([_by_torch(sample, x) for x in factors.split(candidates_at_once(sample))])
    return costs.sum(1, keepdim=True).expand_as(costs) if target.shared else costs


def _by_torch(sample: Sensitivity, factors: Tensor) -> Tensor:
    factors, one = factors[:, :, None], torch.ones(())
    q, k = multiply_adjacent(sample.q, 1 / factors.conj()), multiply_adjacent(sample.k, factors)
    by_channel = sample.k_effect(rounding_error(k, one), q)
    by_channel.addcmul_(rounding_error(q, one), multiply_adjacent(sample.by_query, factors))
    return (by_channel[..., ::2] + by_channel[..., 1::2]).square_().sum(2)
