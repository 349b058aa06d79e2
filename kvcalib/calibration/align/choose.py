"""Choose each KV head's and pair's factor, by the error that rounding then causes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvcalib.calibration.search import Mantissas, in_chunks
from kvcalib.calibration.sensitivity import Sensitivity, rounding_error

from .factors import PairEdit, Target, multiply_pairs

# Rounding repeats with every doubling and every right angle, so one of each covers all.
GAINS = 24
ANGLES = 12


def choose_factors(
    target: Target, samples: Sequence[Sensitivity], mantissas: Mantissas
) -> PairEdit:
    """A factor of 1, which changes nothing, is among the candidates."""
    device = samples[0].q.device
    gains = 2 ** (torch.arange(GAINS) / GAINS - 0.5) if target.gains else torch.ones(1)
    angles = torch.arange(ANGLES if target.angles else 1) * (math.pi / 2 / ANGLES)
    candidates = torch.polar(*torch.cartesian_prod(gains, angles).unbind(1))
    q_scale, k_scale = (
        torch.tensor(mantissas[x], device=device)[:, None, None] for x in ("q", "k")
    )
    pairs = target.pairs.to(device)

    def costs(sample: Sensitivity, factors: Tensor) -> Tensor:
        """[candidates, kv_heads, pairs]. Each pair is chosen by itself: jointly gains nothing."""
        q, k = (
            multiply_pairs(sample.q, pairs, 1 / factors.conj()),
            multiply_pairs(sample.k, pairs, factors),
        )
        by_channel = sample.k_effect(rounding_error(k, k_scale), q)
        by_channel += rounding_error(q, q_scale) * multiply_pairs(sample.by_query, pairs, factors)
        return (by_channel[..., pairs[0]] + by_channel[..., pairs[1]]).square().sum(2)

    on_device = candidates.to(device)
    by_row = [torch.cat([costs(s, some) for some in in_chunks(on_device, s)]) for s in samples]
    cost = torch.stack(by_row).sum(0).cpu()
    if target.shared:
        cost = cost.sum(1, keepdim=True).expand_as(cost)
    return PairEdit(target, candidates[cost.argmin(0)])
