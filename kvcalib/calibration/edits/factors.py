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

from kvcalib.calibration.search import candidates_at_once
from kvcalib.calibration.sensitivity import Sensitivity, rounding_error

from .maps import HeadMap
from .sites import Target

# Rounding repeats with every doubling and every right angle, so one of each covers all.
GAINS = 24
ANGLES = 12
# Most candidates show early that they are poor. After each of these many keys, so many are kept.
_ROUNDS = {"cpu": ((1200, 40), (5000, 8)), "cuda": ((5000, 48), (16000, 12))}


def choose_factors(target: Target, samples: Sequence[Sensitivity]) -> HeadMap:
    """For scales that are powers of two. A factor of 1 is among the candidates."""
    device, heads = samples[0].k.device, len(samples[0].k)
    gains = 2 ** (torch.arange(GAINS) / GAINS - 0.5) if target.gains else torch.ones(1)
    angles = torch.arange(ANGLES if target.angles else 1) * (math.pi / 2 / ANGLES)
    grid = torch.polar(*torch.cartesian_prod(gains, angles).unbind(1)).to(device)
    candidates = grid[:, None, None].expand(-1, heads, target.pairs.shape[1])
    cost = torch.zeros(candidates.shape, device=device)

    # Short rows have the most queries for their keys.
    ordered = sorted(samples, key=lambda sample: sample.k.shape[1])
    for sample, keys in zip(ordered, accumulate(s.k.shape[1] for s in ordered), strict=True):
        chunks = candidates.split(candidates_at_once(sample))
        paired = _paired(sample, target.pairs)
        costs = torch.cat([_costs(paired, some) for some in chunks])
        cost += costs.sum(1, keepdim=True) if target.shared else costs
        keep = min([len(cost), *(count for after, count in _ROUNDS[device.type] if keys >= after)])
        best = cost.argsort(dim=0, stable=True)[:keep]
        candidates, cost = candidates.gather(0, best), cost.gather(0, best)
    return target.multiplying(candidates.gather(0, cost.argmin(0, keepdim=True))[0].cpu())


def _paired(sample: Sensitivity, pairs: Tensor) -> Sensitivity:
    """With each pair's channels side by side, so that they can be viewed as a complex number."""
    order = pairs.T.flatten().to(sample.k.device)
    q, k, by_query = (x[..., order].contiguous() for x in (sample.q, sample.k, sample.by_query))
    return replace(sample, q=q, k=k, by_query=by_query)


def _costs(sample: Sensitivity, factors: Tensor) -> Tensor:
    """[candidates, kv_heads, pairs]. Each pair is chosen by itself: jointly gains nothing."""
    factors, one = factors[:, :, None], torch.ones(())
    q, k = _times(sample.q, 1 / factors.conj()), _times(sample.k, factors)
    by_channel = sample.k_effect(rounding_error(k, one), q)
    by_channel.addcmul_(rounding_error(q, one), _times(sample.by_query, factors))
    return (by_channel[..., ::2] + by_channel[..., 1::2]).square_().sum(2)


def _times(paired: Tensor, factors: Tensor) -> Tensor:
    numbers = torch.view_as_complex(paired.unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * factors).flatten(-2)
