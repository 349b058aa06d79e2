"""Choose each scale by the error that it causes in the layer's output.

Inside its range, fp8 rounds alike in every octave. So the search is for a mantissa in [1, 2), and
the octave follows from the headroom once the true maximum is known.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvcalib.scales import KINDS, Kind, LayerScales

from .sensitivity import Sensitivity, rounding_error, rounding_errors

Mantissas = dict[Kind, tuple[float, ...]]

# Steps in an octave, all exact in bfloat16, to which some of vLLM's loaders round a scale. Finer
# steps gain nothing on held-out text, and V costs little at any scale.
STEPS: dict[Kind, int] = {"q": 32, "k": 32, "v": 8}
# How far above the smallest allowed scale 1.0 may lie, and still leave small values their digits.
_UNIT_SCALE_REACH = 16
_ELEMENTS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 25}


def search_mantissas(samples: Sequence[Sensitivity], per_head: bool, latent: bool) -> Mantissas:
    """Q and K are chosen together, since their errors on near-constant channels can cancel."""
    device = samples[0].q.device
    grids = {kind: 1 + torch.arange(STEPS[kind], device=device) / STEPS[kind] for kind in KINDS}

    def readings(kind: Kind, effect: Callable[[Sensitivity, Tensor], Tensor]) -> Tensor:
        """[groups of heads that share a scale, candidates, queries]."""
        candidates = grids[kind][:, None, None, None]
        parts = [
            torch.cat([effect(s, some).sum(-1) for some in candidates.split(candidates_at_once(s))])
            for s in samples
        ]
        by_head = torch.cat(parts, -1).transpose(0, 1)
        return by_head if per_head else by_head.transpose(0, 1).flatten(1)[None]

    def k_effect(sample: Sensitivity, scale: Tensor) -> Tensor:
        return sample.k_effect(rounding_errors(sample.k, scale), sample.q)

    def v_effect(sample: Sensitivity, scale: Tensor) -> Tensor:
        return sample.v_effect(rounding_errors(sample.v, scale))

    def latent_effect(sample: Sensitivity, scale: Tensor) -> Tensor:
        return torch.cat([k_effect(sample, scale), v_effect(sample, scale)], -1)

    of_q = readings("q", lambda sample, scale: rounding_error(sample.q, scale) * sample.by_query)
    of_k = readings("k", latent_effect if latent else k_effect)
    apart = of_q.square().sum(-1)[:, :, None] + of_k.square().sum(-1)[:, None, :]
    best = (apart + 2 * of_q @ of_k.mT).flatten(1).argmin(1)
    q, k = grids["q"][best // STEPS["k"]], grids["k"][best % STEPS["k"]]
    v = k if latent else grids["v"][readings("v", v_effect).square().sum(-1).argmin(1)]
    return {"q": tuple(q.tolist()), "k": tuple(k.tolist()), "v": tuple(v.tolist())}


def candidates_at_once(sample: Sensitivity) -> int:
    size = max(sample.k.numel(), sample.q.numel())
    return max(1, _ELEMENTS_AT_ONCE[sample.q.device.type] // size)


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
