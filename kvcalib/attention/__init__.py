"""Attention over a paged fp8 cache, on vLLM's layout.

    cache        fp8 [blocks, kv_heads, block_size, width], K then V, last axis contiguous
    q, k, v      [tokens, heads, head_dim], the sequences end to end
    scales       float32 [1] or [kv_heads]

CUDA tensors take the fused Triton kernels, and CPU tensors the float32 reference. Either way the
cache tensor's own dtype alone decides how its bytes are read.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from . import reference
from .call import Call, Variant, check_write

__all__ = ["kernel_for", "paged_attention", "write_cache"]


@functools.cache
def kernel_for(device: torch.device) -> Literal["triton", "reference"]:
    """Which path serves a device. GPUs before Ada (8.9) have no fp8 units."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        "triton" if nvidia and torch.cuda.get_device_capability(device) >= (8, 9) else "reference"
    )


def write_cache(
    k: Tensor, v: Tensor | None, cache: Tensor, slots: Tensor, *, k_scale: Tensor, v_scale: Tensor
) -> None:
    """Store fp8(x / scale), saturating, at `slots` (block * block_size + offset).

    A negative slot marks padding and is skipped. With no `v`, `k` is MLA's latent and positional
    key and fills the whole entry, under `k_scale`.
    """
    if kernel_for(cache.device) == "reference":
        return reference.write_cache(k, v, cache, slots, k_scale=k_scale, v_scale=v_scale)
    k, v, v_scale = check_write(k, v, cache, slots, k_scale, v_scale)
    from .kernels.write import write

    with torch.cuda.device(cache.device):
        write(k, v, cache, slots, k_scale, v_scale)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    *,
    max_query_len: int,
    max_seq_len: int,
    q_scale: Tensor | None,
    k_scale: Tensor,
    v_scale: Tensor,
    softmax_scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunk: int | None = None,
    latent_dim: int | None = None,
    v_head_dim: int | None = None,
) -> Tensor:
    """Causal attention, with each sequence's queries at its end.

    A 16-bit `q` is rounded to e4m3 by `q_scale`, or kept as it is if that is None. The output has
    `q`'s dtype, or bfloat16 for an fp8 `q`. A query sees its last `window` keys, itself included,
    and only those of its own `chunk` of positions. `sinks` is one logit per query head that joins
    the softmax and carries no value.

    With `latent_dim` the cache is MLA's: K is a whole entry, and V its first `latent_dim` values.
    Pass the one scale as both `k_scale` and `v_scale`. Give `v_head_dim` if V is not as wide as K.
    """
    variant = Variant.of(q, softmax_scale, window, chunk, softcap, sinks)
    call = Call(
        q, cache, block_table, cu_seqlens_q, seq_lens, max_query_len, max_seq_len,
        q_scale, k_scale, v_scale, variant, latent_dim, v_head_dim,
    )  # fmt: skip
    if kernel_for(cache.device) == "reference":
        return reference.attend(call)
    attend: Callable[[Call], Tensor] = _kernels().attend
    if cache.get_device() == torch.cuda.current_device():
        return attend(call)
    with torch.cuda.device(cache.device):
        return attend(call)


@functools.cache
def _kernels() -> ModuleType:
    """Triton comes only with CUDA builds of torch, and even a repeated import takes time."""
    from . import kernels

    return kernels
