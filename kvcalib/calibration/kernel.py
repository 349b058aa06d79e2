"""The searches for scales and for factors, in Triton. Imported only when a CUDA tensor arrives."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from kvcalib.attention.kernels.common import Value, ceil_div
from kvcalib.attention.rounding import SPLITTER

_ELEMENTS_PER_PROGRAM = 1024
_FACTORS, _QUERIES, _KEYS = 64, 128, 32  # in a tile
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
    candidates, heads, pairs = factors.shape
    q, by_query = (_in_whole_tiles(x.mT, 1, _QUERIES) for x in (q, by_query))
    k, by_score = _in_whole_tiles(k.mT, 1, _KEYS), _in_whole_tiles(by_score, _QUERIES, _KEYS)
    blocks, tiles = by_score.shape[1] // _QUERIES, by_score.shape[2] // _KEYS
    by_head = torch.view_as_real(factors.transpose(0, 1).contiguous())
    out = by_head.new_empty(blocks, heads, candidates, pairs)
    _factor_costs[(ceil_div(candidates * pairs, _FACTORS), blocks, heads)](
        q, k, by_score, by_query, by_head, out, tiles, candidates * pairs, pairs,
        QUERIES=_QUERIES, KEYS=_KEYS, FACTORS=_FACTORS, num_warps=4, num_stages=4, **_UNFUSED,
    )  # fmt: skip
    return out.sum(0).transpose(0, 1)


def _in_whole_tiles(x: Tensor, rows: int, columns: int) -> Tensor:
    """Padded with zeros, which add to no sum. Loads without a mask are several times as fast."""
    padding = (0, -x.shape[2] % columns, 0, -x.shape[1] % rows)
    return (pad(x, padding) if any(padding) else x).contiguous()


@triton.jit(do_not_specialize=["tiles", "count", "pairs"])
def _factor_costs(
    q_ptr: Value, k_ptr: Value, by_score_ptr: Value, by_query_ptr: Value, factors_ptr: Value,
    out_ptr: Value, tiles: Value, count: Value, pairs: Value,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FACTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Some of a head's `count` factors, on some of its queries. Each pair is x + iy."""
    head, keys, queries = tl.program_id(2).to(tl.int64), tiles * KEYS, tl.num_programs(1) * QUERIES
    factor = tl.program_id(0) * FACTORS + tl.arange(0, FACTORS)
    query, key = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    factors_ptr += 2 * (head * count + factor % count)[:, None]
    x, y = tl.load(factors_ptr), tl.load(factors_ptr + 1)
    pair = (head * pairs + factor % pairs)[:, None]
    by_score_ptr += (head * queries + query[None, :]) * keys + key[:, None]
    of_x = tl.zeros([FACTORS, QUERIES], tl.float32)
    of_y = of_x
    for start in range(0, keys, KEYS):
        by_score = tl.load(by_score_ptr + start)
        k_x, k_y = _times(_load_pairs(k_ptr + start, pair, key, keys), x, y)
        of_x = tl.dot(_error(k_x).to(by_score.dtype), by_score, of_x)
        of_y = tl.dot(_error(k_y).to(by_score.dtype), by_score, of_y)
    size = x * x + y * y
    q = _load_pairs(q_ptr, pair, query, queries)
    q_x, q_y = _times(q, tl.div_rn(x, size), tl.div_rn(y, size))
    by_x, by_y = _times(_load_pairs(by_query_ptr, pair, query, queries), x, y)
    reading = of_x * q_x + of_y * q_y + _error(q_x) * by_x + _error(q_y) * by_y
    out_ptr += (tl.program_id(1) * tl.num_programs(2) + head) * count
    tl.store(out_ptr + factor, tl.sum(reading * reading, 1), factor < count)


@triton.jit
def _load_pairs(ptr: Value, pair: Value, token: Value, tokens: Value) -> tuple[Value, Value]:
    """From [pairs, 2, tokens]."""
    ptr += 2 * pair * tokens + token[None, :]
    return tl.load(ptr), tl.load(ptr + tokens)


@triton.jit
def _times(pairs: Value, x: Value, y: Value) -> tuple[Value, Value]:
    return pairs[0] * x - pairs[1] * y, pairs[0] * y + pairs[1] * x


@triton.jit
def _error(x: Value) -> Value:
    spread = x * _SPLITTER
    return spread - (spread - x) - x
