"""Triton kernels for the steps between matrix products. Each is one pass, computing in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import FUSE, Value, ceil_div, padded

_ELEMENTS_PER_PROGRAM, _CHANNELS_PER_PROGRAM = 4096, 128


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [rows, heads, tokens, dim] by [1, tokens, dim], pairing channel i with i + dim / 2."""
    rows, heads, tokens, dim = x.shape
    out = x.new_empty(rows, tokens, heads, dim)
    block_d = padded(dim // 2)
    block = _ELEMENTS_PER_PROGRAM // (2 * block_d)
    _rope[(ceil_div(rows * tokens * heads, block),)](
        x, cos.contiguous(), sin.contiguous(), out, rows * tokens * heads, tokens, *x.stride()[:3],
        HEADS=heads, HALF=dim // 2, BLOCK=block, BLOCK_D=block_d, **FUSE,
    )  # fmt: skip
    return out.transpose(1, 2)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, written over `gate`."""
    gate, count = gate.contiguous(), gate.numel()
    grid = (ceil_div(count, _ELEMENTS_PER_PROGRAM),)
    _swiglu[grid](gate, up.contiguous(), count, BLOCK=_ELEMENTS_PER_PROGRAM, num_warps=8, **FUSE)
    return gate


def offset_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm times 1 + `weight`, which 16 bits would round."""
    if x.stride(-1) != 1 or torch.empty_like(x, device="meta").stride() != x.stride():
        x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    count, rows = x.numel() // width, max(_ELEMENTS_PER_PROGRAM // padded(width), 1)
    _offset_norm[(ceil_div(count, rows),)](
        x, weight, out, count, epsilon, WIDTH=width, ROWS=rows, COLUMNS=padded(width),
        num_warps=8, **FUSE,
    )  # fmt: skip
    return out


def causal_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Each channel of [rows, tokens, channels] with its own [channels, taps], and then SiLU."""
    out, (rows, tokens, channels) = x.new_empty(x.shape), x.shape
    block = _ELEMENTS_PER_PROGRAM // _CHANNELS_PER_PROGRAM
    _convolve[(ceil_div(rows * tokens, block), ceil_div(channels, _CHANNELS_PER_PROGRAM))](
        x.contiguous(), weight.contiguous(), out, rows * tokens, tokens,
        WIDTH=channels, TAPS=weight.shape[1], ROWS=block, COLUMNS=_CHANNELS_PER_PROGRAM, **FUSE,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "tokens"])
def _rope(
    x_ptr: Value, cos_ptr: Value, sin_ptr: Value, out_ptr: Value, count: Value, tokens: Value,
    row_stride: Value, head_stride: Value, token_stride: Value,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, token = (index // HEADS // tokens).to(tl.int64), (index // HEADS % tokens).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    real = (index < count) & (d < HALF)
    x_ptr += (
        row * row_stride + (index % HEADS).to(tl.int64) * head_stride + token * token_stride + d
    )
    low, high = tl.load(x_ptr, real).to(tl.float32), tl.load(x_ptr + HALF, real).to(tl.float32)
    cos_ptr += token * 2 * HALF + d
    sin_ptr += token * 2 * HALF + d
    out_ptr += index.to(tl.int64) * 2 * HALF + d
    tl.store(out_ptr, low * tl.load(cos_ptr, real) - high * tl.load(sin_ptr, real), real)
    turned = high * tl.load(cos_ptr + HALF, real) + low * tl.load(sin_ptr + HALF, real)
    tl.store(out_ptr + HALF, turned, real)


@triton.jit
def _swiglu(gate_ptr: Value, up_ptr: Value, count: Value, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < count).to(tl.float32)
    tl.store(gate_ptr + at, gate * tl.sigmoid(gate) * tl.load(up_ptr + at, at < count), at < count)


@triton.jit(do_not_specialize=["count"])
def _offset_norm(
    x_ptr: Value, weight_ptr: Value, out_ptr: Value, count: Value, epsilon: Value,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.arange(0, COLUMNS)[None, :]
    real = (row < count) & (d < WIDTH)
    x = tl.load(x_ptr + row * WIDTH + d, real, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    gain = 1.0 + tl.load(weight_ptr + d, d < WIDTH).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + d, x * gain, real)


@triton.jit(do_not_specialize=["count", "tokens"])
def _convolve(
    x_ptr: Value, weight_ptr: Value, out_ptr: Value, count: Value, tokens: Value,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, real = row.to(tl.int64) * WIDTH + d, (row < count) & (d < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for back in tl.static_range(TAPS):
        x = tl.load(x_ptr + at - back * WIDTH, real & (row % tokens >= back), 0.0)
        total += x.to(tl.float32) * tl.load(weight_ptr + d * TAPS + TAPS - 1 - back, d < WIDTH)
    tl.store(out_ptr + at, total * tl.sigmoid(total), real)
