"""Round activations to fp8 in one Triton kernel. Imported only when a CUDA tensor arrives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import FUSE, Value, ceil_div, padded, to_fp8

_ELEMENTS_AT_ONCE = 4096


def round_groups(
    groups: Tensor, static: Tensor | None, smallest_scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """[groups, width] to the same in `dtype`, and each group's scale, as [groups, 1].

    In fp8, the values are in units of that scale. In any other dtype they are scaled back.
    """
    count, width = groups.shape
    out = groups.new_empty(count, width, dtype=dtype)
    scales = groups.new_empty(count, 1, dtype=torch.float32)
    columns = min(padded(width), _ELEMENTS_AT_ONCE)
    rows = _ELEMENTS_AT_ONCE // columns
    with torch.cuda.device(groups.device):
        _round[(ceil_div(count, rows),)](
            groups.contiguous(), static, out, scales, count, smallest_scale,
            WIDTH=width, ROWS=rows, COLUMNS=columns, **FUSE,
        )  # fmt: skip
    return out, scales


@triton.jit(do_not_specialize=["count", "static_ptr"])
def _round(
    x_ptr: Value, static_ptr: Value, out_ptr: Value, scales_ptr: Value,
    count: Value, smallest_scale: Value,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    scale = tl.zeros([ROWS, 1], tl.float32)
    if static_ptr is None:
        for start in range(0, WIDTH, COLUMNS):
            real = (row < count) & (start + column < WIDTH)
            x = tl.load(x_ptr + row * WIDTH + start + column, real, 0.0).to(tl.float32)
            scale = tl.maximum(scale, tl.max(tl.abs(x), 1, keep_dims=True))
        scale = tl.maximum(tl.div_rn(scale, 448.0), smallest_scale)
    else:
        scale += tl.load(static_ptr)
    tl.store(scales_ptr + row, scale, row < count)
    reciprocal = tl.div_rn(1.0, scale)
    for start in range(0, WIDTH, COLUMNS):
        at, real = row * WIDTH + start + column, (row < count) & (start + column < WIDTH)
        out = to_fp8(tl.load(x_ptr + at, real).to(tl.float32) * reciprocal, tl.float8e4nv)
        if not out_ptr.dtype.element_ty.is_fp8():
            out = out.to(tl.float32) * scale
        tl.store(out_ptr + at, out, real)
