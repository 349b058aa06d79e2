"""A matrix product in Triton, for a Linear or a stack of experts, in fp8 or in 16 bits.

Imported only when a CUDA tensor arrives.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvcalib.attention.kernels.common import FUSE, Value, ceil_div, hardware, padded

from .scheme import BLOCK

_ROWS, _WARPS, _STAGES = 128, 8, 4
_TILES_ABREAST = tl.constexpr(8)  # of rows, which share a weight's tiles in the L2 cache


@dataclass(frozen=True)
class Routes:
    """`chosen` is each token's experts, [tokens, k]. A product has one row for each entry."""

    chosen: Tensor
    experts: int

    @cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """The rows in the order of their experts, and where in that order each expert starts."""
        chosen, order = self.chosen.flatten().short().sort()
        experts = torch.arange(self.experts + 1, dtype=chosen.dtype, device=chosen.device)
        return order, torch.searchsorted(chosen, experts, out_int32=True)


def multiply(
    x: Tensor,
    weight: Tensor,
    dtype: torch.dtype,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    routes: Routes | None = None,
    gains: Tensor | None = None,
) -> Tensor:
    """(x · weightᵀ + bias) * gains, with one gain a row. `weight` is a contiguous [out, in].

    With `routes`, the weight, its scales and its bias each have a first axis of experts. `x` then
    has a row for each token, or one for each of their choices.

    In fp8, the `scales` of x and of the weight are [rows or 1, 1] and [out, 1]. Or they are by
    block: [rows, in / BLOCK] and [out / BLOCK, in / BLOCK], rounded up.
    """
    (width, depth), count = weight.shape[-2:], routes.chosen.numel() if routes else len(x)
    order, starts = routes.by_expert if routes else (None, None)
    x_scales, weight_scales = scales or (None, None)
    by_block = weight_scales is not None and weight_scales.shape[-2:] != (width, 1)
    experts, out = routes.experts if routes else 1, x.new_empty(count, width, dtype=dtype)
    # No more tiles than this hold rows, since only an expert's last one is part empty.
    tiles = ceil_div(count, _ROWS) + experts - 1
    parts = 2 if routes else 1  # as measured on an H100
    stage_bytes = (_ROWS + parts * BLOCK) * BLOCK
    stages = min(_STAGES, hardware(x.device).shared_memory_per_block_optin // stage_bytes)
    step = BLOCK // x.dtype.itemsize
    weights = TensorDescriptor.from_tensor(weight.view(-1, depth), [BLOCK, step])
    with torch.cuda.device(x.device):
        _multiply[(tiles * ceil_div(width, parts * BLOCK),)](
            x.contiguous(), weights, out, x_scales, weight_scales, bias, gains, order, starts,
            count, count // len(x), int(x_scales is not None and len(x_scales) > 1), width, depth,
            EXPERTS=experts, PADDED_EXPERTS=padded(experts), BY_BLOCK=by_block,
            ROWS=_ROWS, COLUMNS=BLOCK, PARTS=parts, STEP=step, RAGGED=depth % step > 0,
            num_warps=_WARPS, num_stages=stages, **FUSE,
        )  # fmt: skip
    return out


@triton.jit
def _locate(
    starts_ptr: Value, tile: Value,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """A tile's expert, its first place in the order, and the end of that expert's places."""
    each = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(starts_ptr + each, each < EXPERTS, 0)
    ends = tl.load(starts_ptr + each + 1, each < EXPERTS, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(own * each), tl.sum(own * (starts + within * ROWS)), tl.sum(own * ends)


@triton.jit(do_not_specialize=["count", "copies", "x_scale_step", "x_scales_ptr", "gains_ptr"])
def _multiply(
    x_ptr: Value, weights: Value, out_ptr: Value, x_scales_ptr: Value, scales_ptr: Value,
    bias_ptr: Value, gains_ptr: Value, order_ptr: Value, starts_ptr: Value,
    count: Value, copies: Value, x_scale_step: Value, width: Value, depth: Value,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, BY_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr, STEP: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of the output, in `PARTS` side by side. Each part is within one block of scales."""
    across, blocks = tl.cdiv(width, PARTS * COLUMNS), tl.cdiv(width, COLUMNS)
    steps = tl.cdiv(depth, STEP)
    program, tiles = tl.program_id(0), tl.num_programs(0) // across
    tile, span = tl.swizzle2d(program // across, program % across, tiles, across, _TILES_ABREAST)
    if order_ptr is None:
        expert, first, end = tl.zeros([], tl.int32), tile * ROWS, count
    else:
        expert, first, end = _locate(starts_ptr, tile, EXPERTS, PADDED_EXPERTS, ROWS)
    if first >= end:
        return

    # Rows beyond the end repeat the last, and columns are the next expert's. Neither is stored.
    places, channels = first + tl.arange(0, ROWS), tl.arange(0, STEP)[None, :]
    rows = tl.minimum(places, end - 1)
    if order_ptr is not None:
        rows = tl.load(order_ptr + rows).to(tl.int32)
    tokens = (rows // copies).to(tl.int64)
    x_ptr += tokens[:, None] * depth + channels
    if BY_BLOCK:
        x_scales_ptr += tokens * steps
    sums: Value = ()
    for _ in tl.static_range(PARTS):
        sums += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    for step in range(steps):
        if RAGGED:
            x = tl.load(x_ptr + step * STEP, channels < depth - step * STEP, 0.0)
        else:
            x = tl.load(x_ptr + step * STEP)
        summed: Value = ()
        if BY_BLOCK:
            x_scale = tl.load(x_scales_ptr + step)
        for part in tl.static_range(PARTS):
            block = span * PARTS + part
            weight = weights.load([expert * width + block * COLUMNS, step * STEP])
            if BY_BLOCK:
                scale = tl.load(
                    scales_ptr + (expert * blocks + tl.minimum(block, blocks - 1)) * steps + step
                )
                total = tl.fma(tl.dot(x, weight.T), (x_scale * scale)[:, None], sums[part])
            elif x.dtype.is_fp8():  # Hopper's fp8 units drift if left to carry a long sum
                total = tl.dot(x, weight.T, sums[part], max_num_imprecise_acc=STEP)
            else:
                total = tl.dot(x, weight.T, sums[part])
            summed += (total,)
        sums = summed

    for part in tl.static_range(PARTS):
        out, columns = sums[part], (span * PARTS + part) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        if scales_ptr is not None and not BY_BLOCK:
            out *= tl.load(x_scales_ptr + tokens * x_scale_step)[:, None]
            out *= tl.load(scales_ptr + expert * width + columns, columns < width)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + expert * width + columns, columns < width).to(tl.float32)
        if gains_ptr is not None:
            out *= tl.load(gains_ptr + rows).to(tl.float32)[:, None]
        real = (places < end)[:, None] & (columns < width)
        tl.store(out_ptr + rows.to(tl.int64)[:, None] * width + columns, out, real)
