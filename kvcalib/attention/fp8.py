"""fp8 rounding, as the engines do it: divide, saturate, round to nearest even."""

import torch
from torch import Tensor

from kvcalib.cache_format import FORMATS, QUERY_FORMAT

FP8_DTYPES = {name: getattr(torch, f.torch_dtype) for name, f in FORMATS.items() if name.is_fp8}
QUERY_DTYPE: torch.dtype = getattr(torch, QUERY_FORMAT.torch_dtype)


def by_head(scale: Tensor, heads: int) -> Tensor:
    """Shape a [1] or [kv_heads] scale to broadcast over [tokens, heads, head_dim]."""
    return scale.repeat_interleave(heads // len(scale))[:, None]


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    # A bare cast overflows to NaN on some torch builds and saturates on others.
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def quantise(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return saturate(x.float() / by_head(scale, x.shape[-2]), dtype)


def quantise_query(q: Tensor, scale: Tensor) -> Tensor:
    """vLLM multiplies Q by the reciprocal, which can round a tie the other way."""
    return saturate(q.float() * by_head(scale, q.shape[-2]).reciprocal(), QUERY_DTYPE)


def dequantise(stored: Tensor, scale: Tensor) -> Tensor:
    return stored.float() * by_head(scale, stored.shape[-2])
