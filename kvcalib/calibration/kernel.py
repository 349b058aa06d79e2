"""The searches for scales and for factors, in Triton. Imported only when a CUDA tensor arrives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvcalib.attention.kernels.common import Value, ceil_div
from kvcalib.attention.rounding import SPLITTER

_ELEMENTS_PER_PROGRAM = 1024
_QUERIES, _KEYS, _FACTORS = 128, 64, 32  # in a tile
_SPLITTER = tl.constexpr(SPLITTER)
_UNFUSED = {"enable_fp_fusion": False}  # the split rests on each step's own rounding


def rounding_errors(x: Tensor, scales: Tensor) -> Tensor:
    """[h, t, d] to bfloat16 [c, h, t, d], which lies in memory as [h, t, c, d]."""
    heads, keys, width = x.shape
    out = x.new_empty(heads, keys, len(scales), width, dtype=torch.bfloat16)
    _errors[(ceil_div(x.numel(), _ELEMENTS_PER_PROGRAM),)](
        x.contiguous(), scales, out, x.numel(), len(scales),
        WIDTH=width, BLOCK=_ELEMENTS_PER_PROGRAM, **_UNFUSED,
    )  # fmt: skip
    return out.permute(2, 0, 1, 3)


@triton.jit(do_not_specialize=["scales_ptr", "candidates"])
def _errors(
    x_ptr: Value, scales_ptr: Value, out_ptr: Value, count: Value, candidates: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    out_ptr += at // WIDTH * candidates * WIDTH + at % WIDTH
    for candidate in range(candidates):
        scale = tl.load(scales_ptr + candidate)
        tl.store(out_ptr + candidate * WIDTH, _error(tl.div_rn(x, scale)) * scale, at < count)


def factor_costs(
    q: Tensor, k: Tensor, by_score: Tensor, by_query: Tensor, factors: Tensor
) -> Tensor:
    """As in edits/factors.py, but no candidate's Q or K reaches memory."""
    (heads, queries, keys), (candidates, _, pairs) = by_score.shape, factors.shape
    blocks, count = ceil_div(queries, _QUERIES), candidates * pairs
    by_head = torch.view_as_real(factors.transpose(0, 1).contiguous())
    out = by_head.new_empty(blocks, heads, candidates, pairs)
    _factor_costs[(ceil_div(count, _FACTORS), blocks, heads)](
        *(x.contiguous() for x in (q, k, by_score, by_query)),
        by_head, out, queries, keys, count, pairs,
        QUERIES=_QUERIES, KEYS=_KEYS, FACTORS=_FACTORS, num_warps=8, num_stages=1, **_UNFUSED,
    )  # fmt: skip
    return out.sum(0).transpose(0, 1)


@triton.jit(do_not_specialize=["queries", "keys", "count", "pairs"])
def _factor_costs(
    q_ptr: Value, k_ptr: Value, by_score_ptr: Value, by_query_ptr: Value, factors_ptr: Value,
    out_ptr: Value, queries: Value, keys: Value, count: Value, pairs: Value,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FACTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Some of a head's `count` factors, on some of its queries. Each pair is x + iy."""
    column = tl.program_id(0) * FACTORS + tl.arange(0, FACTORS)
    query = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)[:, None]
    head, pair = tl.program_id(2).to(tl.int64), (column % pairs)[None, :]
    x, y = _load_pairs(factors_ptr, (head * count + column)[None, :], (column < count)[None, :])
    by_score_ptr += head * queries * keys
    k_ptr += head * keys * pairs * 2
    is_query = query < queries
    of_x = tl.zeros([QUERIES, FACTORS], tl.float32)
    of_y = of_x
    for start in range(0, keys, KEYS):
        key = start + tl.arange(0, KEYS)
        by_score = tl.load(by_score_ptr + query * keys + key, is_query & (key < keys), 0.0)
        k = _load_pairs(k_ptr, key[:, None] * pairs + pair, key[:, None] < keys)
        k_x, k_y = _times(k, x, y)
        of_x = tl.dot(by_score, _error(k_x).to(by_score.dtype), of_x)
        of_y = tl.dot(by_score, _error(k_y).to(by_score.dtype), of_y)
    at, size = (head * queries + query) * pairs + pair, x * x + y * y
    q_x, q_y = _times(_load_pairs(q_ptr, at, is_query), tl.div_rn(x, size), tl.div_rn(y, size))
    by_x, by_y = _times(_load_pairs(by_query_ptr, at, is_query), x, y)
    reading = of_x * q_x + of_y * q_y + _error(q_x) * by_x + _error(q_y) * by_y
    out_ptr += (tl.program_id(1) * tl.num_programs(2) + head) * count
    tl.store(out_ptr + column, tl.sum(reading * reading, 0), column < count)


@triton.jit
def _load_pairs(ptr: Value, at: Value, mask: Value) -> tuple[Value, Value]:
    return tl.load(ptr + 2 * at, mask, 0.0), tl.load(ptr + 2 * at + 1, mask, 0.0)


@triton.jit
def _times(pairs: Value, x: Value, y: Value) -> tuple[Value, Value]:
    return pairs[0] * x - pairs[1] * y, pairs[0] * y + pairs[1] * x


@triton.jit
def _error(x: Value) -> Value:
    spread = x * _SPLITTER
    return spread - (spread - x) - x
