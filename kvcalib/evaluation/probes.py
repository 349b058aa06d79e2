"""Per-layer measurements. Their yardstick is exact attention on plain tensors, with no paging.

It shares nothing with the path under test but the rounding rule, so a path that misreads its
cache cannot agree with it.
"""

import torch
from torch import Tensor

from kvcalib.attention import fp8
from kvcalib.attention.exact import exact_attention
from kvcalib.runtime.attention import Attention, Cached
from kvcalib.scales import Kind

from .cache import Fp8Cache, is_decoded

QUERIES_PER_ROW = 64


def range_counts(attention: Attention, cache: Fp8Cache, kind: Kind) -> Tensor:
    """How many values are non-zero, and how many of those clip, or round to zero."""
    x = getattr(attention.cached, kind)
    limits = torch.finfo(fp8.QUERY_DTYPE if kind == "q" else fp8.FP8_DTYPES[cache.dtype])
    size = x.abs() / fp8.by_head(cache.scales(attention)[kind], x.shape[1])
    # Within half a step of the largest value, saturating is only rounding.
    clipped = size > limits.max * (1 + limits.eps / 2)
    zeros = (size == 0).count_nonzero()
    flushed = (size <= limits.tiny * limits.eps / 2).count_nonzero()
    return torch.stack([x.numel() - zeros, clipped.count_nonzero(), flushed - zeros])


def rounding_error(attention: Attention, cache: Fp8Cache) -> Tensor:
    """What fp8 costs this layer, as squared norms: of the difference, and of the true output."""
    rounded = _sampled_attention(attention, _rounded(attention, cache))
    return _squares(rounded, _sampled_attention(attention, attention.cached))


def path_error(attention: Attention, cache: Fp8Cache, attended: Tensor) -> Tensor:
    """How far the attention path's output is from what its fp8 inputs should give."""
    rows = zip(attended.split(attention.lengths), _samples(attention), strict=True)
    sampled = torch.cat([row[positions] for row, positions in rows])
    return _squares(sampled, _sampled_attention(attention, _rounded(attention, cache)))


def _rounded(attention: Attention, cache: Fp8Cache) -> Cached:
    cached, scales, dtype = attention.cached, cache.scales(attention), fp8.FP8_DTYPES[cache.dtype]
    k = fp8.dequantise(fp8.quantise(cached.k, scales["k"], dtype), scales["k"])
    v = fp8.dequantise(fp8.quantise(cached.v, scales["v"], dtype), scales["v"])
    if not cache.fp8_query:
        return Cached(cached.q, k, v)
    return Cached(fp8.dequantise(fp8.quantise_query(cached.q, scales["q"]), scales["q"]), k, v)


def _samples(attention: Attention) -> list[Tensor]:
    """Each row's sampled positions: spread out, ending at its last, and all decode steps."""
    samples = []
    for length in attention.lengths:
        steps = is_decoded(torch.arange(length), torch.tensor(length)).nonzero().flatten()
        stride = -(-len(steps) // QUERIES_PER_ROW)
        spread = steps[(len(steps) - 1) % stride :: stride]
        samples.append(spread)
    return samples


def _sampled_attention(attention: Attention, inputs: Cached) -> Tensor:
    rows = (x.split(attention.lengths) for x in (inputs.q, inputs.k, inputs.v))
    return torch.cat(
        [
            exact_attention(q[positions], k, v, positions, attention.variant)
            for q, k, v, positions in zip(*rows, _samples(attention), strict=True)
        ]
    )


def _squares(actual: Tensor, expected: Tensor) -> Tensor:
    return torch.stack([(actual - expected).square().sum(), expected.square().sum()])
