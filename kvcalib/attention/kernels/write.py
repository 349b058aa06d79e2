"""Quantise K and V and scatter them into the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .common import FUSE, UNSPECIALISED, Value, ceil_div, padded, scale_stride, to_fp8

ELEMENTS_PER_PROGRAM = 2048


def write(k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, ks: Tensor, vs: Tensor) -> None:
    tokens, kv_heads, head_dim = k.shape
    width = padded(max(head_dim, v.shape[2]))
    rows = max(ELEMENTS_PER_PROGRAM // width, 1)
    _write[(ceil_div(tokens * kv_heads, rows),)](
        k, v, cache, slots, ks, vs, tokens, len(cache) * cache.shape[2],
        *k.stride()[:2], *v.stride()[:2], *cache.stride()[:3], scale_stride(ks), scale_stride(vs),
        KV_HEADS=kv_heads, K_DIM=head_dim, V_DIM=v.shape[2], PAGE=cache.shape[2],
        ROWS=rows, BLOCK_D=width, **FUSE,
    )  # fmt: skip


@triton.jit(do_not_specialize=UNSPECIALISED)
def _write(
    k_ptr: Value, v_ptr: Value, cache_ptr: Value, slots_ptr: Value,
    k_scale_ptr: Value, v_scale_ptr: Value, tokens: Value, num_slots: Value,
    k_token_stride: Value, k_head_stride: Value, v_token_stride: Value, v_head_stride: Value,
    block_stride: Value, head_stride: Value, slot_stride: Value,
    k_scale_stride: Value, v_scale_stride: Value,
    KV_HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = (row // KV_HEADS).to(tl.int64), (row % KV_HEADS).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    in_k, in_v = (token < tokens) & (d < K_DIM), (token < tokens) & (d < V_DIM)
    k = tl.load(k_ptr + token * k_token_stride + head * k_head_stride + d, in_k)
    v = tl.load(v_ptr + token * v_token_stride + head * v_head_stride + d, in_v)
    slot = tl.load(slots_ptr + token, token < tokens, -1).to(tl.int64)
    live = (slot >= 0) & (slot < num_slots)
    entry = cache_ptr + slot // PAGE * block_stride + head * head_stride + slot % PAGE * slot_stride
    # Triton's `/` is approximate, which would round some ties differently from the engine.
    k = tl.div_rn(k.to(tl.float32), tl.load(k_scale_ptr + head * k_scale_stride))
    v = tl.div_rn(v.to(tl.float32), tl.load(v_scale_ptr + head * v_scale_stride))
    tl.store(entry + d, to_fp8(k, cache_ptr.dtype.element_ty), live & in_k)
    tl.store(entry + K_DIM + d, to_fp8(v, cache_ptr.dtype.element_ty), live & in_v)
