"""The largest magnitudes of Q, K and V, kept on the device so that no batch waits for the host."""

import math

import torch
from torch import Tensor

from kvcalib.errors import ActivationError

from .attention import Attention


def maxima(attention: Attention, per_head: bool = False) -> Tensor:
    """Of |Q|, |K| and |V| over the real tokens: [3, 1], or [3, kv_heads]. NaN stays NaN."""
    cached = attention.cached
    # MLA caches one vector under one scale, so V's range is K's.
    tensors = (cached.q, cached.k, cached.k if attention.latent else cached.v)
    if per_head:
        by_head = (x.abs().amax(0).reshape(cached.k.shape[1], -1).amax(1) for x in tensors)
        return torch.stack(list(by_head)).double()
    extremes = torch.stack([extreme for x in tensors for extreme in x.aminmax()])
    return extremes.abs().view(3, 2).amax(1, keepdim=True).double()


def finite_maxima(layer: int, by_batch: list[Tensor]) -> Tensor:
    """The maxima over a layer's batches, on the host. Raises if one is not finite."""
    amax = torch.stack(by_batch).amax(0).cpu()
    for name, value in zip("QKV", amax.amax(1).tolist(), strict=True):
        if not math.isfinite(value):
            raise ActivationError(
                f"{name} in layer {layer} holds {value}, with no fp8 in use.",
                "Check the weights up to that layer. For a float16 model, try --dtype float32.",
            )
    return amax
