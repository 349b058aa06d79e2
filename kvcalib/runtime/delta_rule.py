"""The gated delta rule, which is the linear attention of Qwen3-Next and its kin, in one kernel.

Each token decays a head's state S, writes u = beta * (v - Sᵀk) into it along k, and reads Sᵀq.
Within a chunk of tokens, the u form a triangular system, which is solved at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import FUSE, Value, ceil_div, padded

WIDEST_KEY = 128
_LEVELS, _CHANNELS = 4, 32  # a chunk has 2**_LEVELS tokens, and a program so many of V's channels


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """From an empty state. Q, K and V are [rows, tokens, heads, dim], and Q and K are normalised
    here. V's heads may share theirs. `g`, the decay's logarithm, and `beta` lack V's last axis."""
    rows, tokens, heads, width = v.shape
    out = v.new_empty(v.shape)
    with torch.cuda.device(v.device):
        _delta_rule[(rows * heads, ceil_div(width, _CHANNELS))](
            *(x.contiguous() for x in (q, k, v, g, beta)), out, tokens,
            HEADS=heads, GROUP=heads // k.shape[2], K_DIM=k.shape[3], V_DIM=width,
            BLOCK_K=padded(k.shape[3]), BLOCK_V=_CHANNELS, LEVELS=_LEVELS, num_stages=2, **FUSE,
        )  # fmt: skip
    return out


@triton.jit
def _inverse_norm(x: Value) -> Value:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + 1e-6)


@triton.jit
def _invert(lower: Value, LEVELS: tl.constexpr) -> Value:
    """(I + lower)⁻¹, by joining blocks of twice the size at each level. A power series would take
    no more products, but loses every digit where keys repeat."""
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def _delta_rule(
    q_ptr: Value, k_ptr: Value, v_ptr: Value, g_ptr: Value, beta_ptr: Value, out_ptr: Value,
    tokens: Value, HEADS: tl.constexpr, GROUP: tl.constexpr, K_DIM: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row. Its products are in tf32, where the engines' are in 16 bits."""
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    n, d = tl.arange(0, 1 << LEVELS), tl.arange(0, BLOCK_K)[None, :]
    channel = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    for start in range(0, tokens, 1 << LEVELS):
        at, real = (row * tokens + start + n) * HEADS + head, start + n < tokens
        in_k, in_v = real[:, None] & (d < K_DIM), real[:, None] & (channel < V_DIM)
        q = tl.load(q_ptr + (at // GROUP)[:, None] * K_DIM + d, in_k, 0.0)
        k = tl.load(k_ptr + (at // GROUP)[:, None] * K_DIM + d, in_k, 0.0)
        v = tl.load(v_ptr + at[:, None] * V_DIM + channel, in_v, 0.0)
        beta = tl.load(beta_ptr + at, real, 0.0).to(tl.float32)[:, None]
        g = tl.load(g_ptr + at, real, 0.0).to(tl.float32)
        q_unit, k_unit = _inverse_norm(q)[:, None] * K_DIM**-0.5, _inverse_norm(k)

        decayed = tl.cumsum(g, 0)
        whole = tl.sum(tl.where(n == (1 << LEVELS) - 1, decayed, 0.0))
        apart = tl.where(
            n[:, None] >= n[None, :], decayed[:, None] - decayed[None, :], -float("inf")
        )
        reach, kept = tl.exp(apart) * k_unit[None, :], tl.exp(decayed)[:, None]
        lower = tl.where(n[:, None] > n[None, :], tl.dot(k, k.T) * reach, 0.0)
        inverse = _invert(lower * beta * k_unit[:, None], LEVELS)
        recalled = tl.dot(k.to(tl.float32), state) * (kept * k_unit[:, None])
        written = tl.dot(inverse, beta * (v - recalled))

        out = tl.dot(tl.dot(q, k.T) * reach, written, tl.dot(q.to(tl.float32), state) * kept)
        tl.store(out_ptr + at[:, None] * V_DIM + channel, out * q_unit, in_v)
        written *= (tl.exp(whole - decayed) * k_unit)[:, None]
        state = tl.dot(k.to(tl.float32).T, written, state * tl.exp(whole))
