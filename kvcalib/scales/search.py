"""Choose each scale by the error that it causes in the layer's output.

Inside its range, fp8 rounds alike in every octave. So the search is for a mantissa in [1, 2), and
the octave follows from the headroom once the true maximum is known.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checkpoint.names import KINDS, Kind
from . import LayerScales
from .sensitivity import Sensitivity, rounding_error

Mantissas = dict[Kind, tuple[float, ...]]

# Steps in an octave, all exact in bfloat16, to which some of vLLM's loaders round a scale. Finer
# steps gain nothing on held-out text, and V costs little at any scale.
STEPS: dict[Kind, int] = {"q": 32, "k": 32, "v": 8}
# How far above the smallest allowed scale 1.0 may lie, and still leave small values their digits.
_UNIT_SCALE_REACH = 16
_ELEMENTS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}


def search_mantissas(samples: Sequence[Sensitivity], per_head: bool, latent: bool) -> Mantissas:
    def best(kind: Kind, effect: Callable[[Sensitivity, Tensor], Tensor]) -> tuple[float, ...]:
        candidates = 1 + torch.arange(STEPS[kind], device=samples[0].q.device) / STEPS[kind]
        cost = total_cost(
            samples, candidates, lambda s, some: effect(s, some[:, None, None, None]).sum(-1)
        )
        return tuple(candidates[(cost if per_head else cost.sum(1, True)).argmin(0)].tolist())

    def k_effect(sample: Sensitivity, scale: Tensor) -> Tensor:
        return sample.k_effect(rounding_error(sample.k, scale), sample.q)

    def v_effect(sample: Sensitivity, scale: Tensor) -> Tensor:
        return sample.v_effect(rounding_error(sample.v, scale))

    q = best("q", lambda sample, scale: rounding_error(sample.q, scale) * sample.by_query)
    if latent:  # one vector is both K and V
        both = best("k", lambda *on: torch.cat([k_effect(*on), v_effect(*on)], -1))
        return {"q": q, "k": both, "v": both}
    return {"q": q, "k": best("k", k_effect), "v": best("v", v_effect)}


def total_cost(
    samples: Sequence[Sensitivity],
    candidates: Tensor,
    readings: Callable[[Sensitivity, Tensor], Tensor],
) -> Tensor:
    """Sum the squares of `readings` [candidates, kv_heads, queries, ...] over all the queries."""
    costs = []
    for sample in samples:
        size = max(sample.k.numel(), sample.q.numel())
        chunks = candidates.split(max(1, _ELEMENTS_AT_ONCE[sample.q.device.type] // size))
        costs.append(torch.cat([readings(sample, some).square().sum(2) for some in chunks]))
    return torch.stack(costs).sum(0)


def searched_scales(floors: LayerScales, mantissas: Mantissas) -> LayerScales:
    q, k, v = (
        tuple(_lift(*pair) for pair in zip(mantissas[kind], floors.of(kind), strict=True))
        for kind in KINDS
    )
    return LayerScales(floors.layer, k, v, q)


def _lift(mantissa: float, floor: float) -> float:
    """The first scale with this mantissa that is not below `floor`; 1.0 if that does as well."""
    if mantissa == 1 and floor <= 1 <= floor * _UNIT_SCALE_REACH:
        return 1.0
    scale = math.ldexp(mantissa, math.frexp(floor)[1] - 1)
    return scale if scale >= floor else 2 * scale
