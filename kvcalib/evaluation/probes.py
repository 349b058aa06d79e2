"""Per-layer measurements. Their yardstick is exact attention on plain tensors, with no paging.

It shares nothing with the path under test but the rounding rule, so a path that misreads its
cache cannot agree with it.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from kvcalib.attention import fp8
from kvcalib.attention.exact import exact_attention
from kvcalib.cache_format import FORMATS, QUERY_FORMAT
from kvcalib.runtime.attention import Attention, Cached
from kvcalib.scales import KINDS, Kind

from .cache import Fp8Cache, is_decoded

QUERIES_PER_ROW = 64


@dataclass(frozen=True)
class _Sums:
    """Tensors that add up over batches and ranks."""

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in names))

    def on_host(self) -> Self:
        return type(self)(*(getattr(self, field.name).cpu() for field in fields(self)))


@dataclass(frozen=True)
class Rounding(_Sums):
    """What fp8 costs a layer. The counts are of Q, K and V."""

    values: Tensor  # that are not zero
    clipped: Tensor
    underflowed: Tensor
    error: Tensor  # the squared norm of the change in the attention output
    size: Tensor  # and that of the output itself


@dataclass(frozen=True)
class PathError(_Sums):
    """How far the attention path's output is from what its fp8 inputs should give."""

    error: Tensor
    size: Tensor


def probe_rounding(attention: Attention, cache: Fp8Cache) -> Rounding:
    counts = torch.stack([_range_counts(attention, cache, kind) for kind in KINDS], 1)
    exact = _sampled_attention(attention, attention.cached)
    rounded = _sampled_attention(attention, _rounded(attention, cache))
    return Rounding(counts[0], counts[1], counts[2], _square(rounded - exact), _square(exact))


def probe_path(attention: Attention, cache: Fp8Cache, attended: Tensor) -> PathError:
    rows = zip(attended.split(attention.lengths), _samples(attention), strict=True)
    sampled = torch.cat([row[positions] for row, positions in rows])
    expected = _sampled_attention(attention, _rounded(attention, cache))
    return PathError(_square(sampled - expected), _square(expected))


def _range_counts(attention: Attention, cache: Fp8Cache, kind: Kind) -> Tensor:
    """How many values are non-zero, and how many of those clip, or round to zero."""
    x, held = getattr(attention.cached, kind), QUERY_FORMAT if kind == "q" else FORMATS[cache.dtype]
    size = x.abs() / fp8.by_head(cache.scales(attention)[kind], x.shape[1])
    zeros = (size == 0).count_nonzero()
    clipped = (size > held.clips_above).count_nonzero()
    flushed = (size <= held.smallest / 2).count_nonzero()
    return torch.stack([x.numel() - zeros, clipped, flushed - zeros])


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


def _square(x: Tensor) -> Tensor:
    return x.square().sum().double()
