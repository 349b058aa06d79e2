"""A gated MLP's first half in one Triton kernel, for Hopper: both products, and their SwiGLU.

The two products are the widest tensors in a layer, and here they never reach memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvcalib.attention.kernels.common import FUSE, Value, hardware

_TILE, _DEPTH = 128, 64
_ROWS_TOGETHER = 16  # of tiles, so that the weights that they share stay in the L2 cache
_FEWEST_TOKENS = 2048  # fewer leave multiprocessors idle, where cuBLAS would take smaller tiles
_ALIGNMENT, _LONGEST_STRIDE = 16, 1 << 40  # in bytes, for the unit that copies tiles


def fits(x: Tensor, gate: Tensor, up: Tensor) -> bool:
    tensors, apart = (x, gate, up), abs(gate.data_ptr() - up.data_ptr())
    return (
        all(t.is_cuda and t.is_contiguous() and t.dtype == x.dtype for t in tensors)
        and hardware(x.device).major == 9
        and x.numel() >= _FEWEST_TOKENS * x.shape[-1]
        and all(t.data_ptr() % _ALIGNMENT == 0 for t in tensors)
        and all(size * x.itemsize % _ALIGNMENT == 0 for size in gate.shape)
        and gate.nbytes <= apart < _LONGEST_STRIDE
    )


def gated_product(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """silu(x @ gate.T) * (x @ up.T), for 16-bit tensors that `fits` takes."""
    rows, (width, depth) = x.flatten(0, -2), gate.shape
    out = x.new_empty(*x.shape[:-1], width)
    # One wide product takes a fifth less time than two. To stack the weights without a copy, the
    # distance between them serves as a stride.
    first, second = sorted((gate, up), key=torch.Tensor.data_ptr)
    apart = (second.data_ptr() - first.data_ptr()) // x.itemsize
    programs = hardware(x.device).multi_processor_count
    _gated_product[(programs,)](
        TensorDescriptor.from_tensor(rows, [_TILE, _DEPTH]),
        TensorDescriptor(first, [2, width, depth], [apart, depth, 1], [2, _TILE, _DEPTH]),
        TensorDescriptor.from_tensor(out.view(-1, width), [_TILE, _TILE]),
        len(rows), width, depth, int(first is gate),
        PROGRAMS=programs, TILE=_TILE, DEPTH=_DEPTH, TOGETHER=_ROWS_TOGETHER,
        num_warps=8, num_stages=4, **FUSE,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "width", "depth", "gate_is_first"])
def _gated_product(
    x: Value, weights: Value, out: Value, tokens: Value, width: Value, depth: Value,
    gate_is_first: Value,
    PROGRAMS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.cdiv(tokens, TILE), tl.cdiv(width, TILE)
    for tile in tl.range(tl.program_id(0), rows * columns, PROGRAMS, flatten=True):
        top, within = tile // (TOGETHER * columns) * TOGETHER, tile % (TOGETHER * columns)
        together = min(rows - top, TOGETHER)
        row, column = (top + within % together) * TILE, within // together * TILE
        both = tl.zeros((TILE, 2 * TILE), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            stacked = weights.load([0, column, step * DEPTH]).reshape(2 * TILE, DEPTH)
            both = tl.dot(x.load([row, step * DEPTH]), stacked.T, both)
        # Rounded, as an engine's products are.
        both = both.to(out.dtype).to(tl.float32)
        first, second = both.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        gate = tl.where(gate_is_first != 0, first, second)
        out.store([row, column], tl.fdiv(first * second, 1 + tl.exp(-gate)).to(out.dtype))
