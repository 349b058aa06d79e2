"""The search's rounding errors in one Triton kernel. Imported only when a CUDA tensor arrives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import Value, ceil_div

_ELEMENTS_PER_PROGRAM = 1024


def rounding_errors(x: Tensor, scales: Tensor, splitter: float) -> Tensor:
    """[h, t, d] to bfloat16 [c, h, t, d], which lies in memory as [h, t, c, d]."""
    heads, keys, width = x.shape
    out = x.new_empty(heads, keys, len(scales), width, dtype=torch.bfloat16)
    _errors[(ceil_div(x.numel(), _ELEMENTS_PER_PROGRAM),)](
        x.contiguous(), scales, out, x.numel(), len(scales), splitter,
        WIDTH=width, BLOCK=_ELEMENTS_PER_PROGRAM,
        enable_fp_fusion=False,  # the split rests on each step's own rounding
    )  # fmt: skip
    return out.permute(2, 0, 1, 3)


@triton.jit(do_not_specialize=["scales_ptr", "candidates"])
def _errors(
    x_ptr: Value, scales_ptr: Value, out_ptr: Value, count: Value, candidates: Value,
    splitter: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    out_ptr += at // WIDTH * candidates * WIDTH + at % WIDTH
    for candidate in range(candidates):
        scale = tl.load(scales_ptr + candidate)
        scaled = tl.div_rn(x, scale)
        spread = scaled * splitter
        error = (spread - (spread - scaled) - scaled) * scale
        tl.store(out_ptr + candidate * WIDTH, error, at < count)
