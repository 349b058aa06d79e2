"""Prefill: gather the pages into tiles once, then run flash attention on fp8 tensor cores."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvcalib.attention.call import Call

from .common import (
    LOG2E,
    NO_SCORE,
    UNSPECIALISED,
    Value,
    cap_scores,
    ceil_div,
    first_visible,
    hardware,
    is_new,
    padded,
    round_query,
    variant_arguments,
)
from .gather import gather_tiles, interleave_keys
from .softmax import locate_block, weigh

# A ragged batch is padded to its longest sequence, so large ones go a few sequences at a time.
SCRATCH_BYTES = 1 << 30
# The specialised kernel is slower to start a block, and level at about half this many queries.
LONG_QUERIES = 8192


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


# By padded head size, as measured on an H100. A register cap lets three or four programs
# share a multiprocessor, so that one's softmax overlaps another's products.
TILINGS = {
    32: Tiling(64, 128, 4, 3),
    64: Tiling(64, 128, 4, 3, registers=128),
    128: Tiling(64, 128, 4, 2, registers=168),
    256: Tiling(128, 128, 8, 2),
}


def _tiling(block_d: int, itemsize: int, gpu: Any) -> Tiling:
    """16-bit tiles, and GPUs with less shared memory, take fewer keys at a time."""
    tiling = TILINGS[block_d] if gpu.major == 9 else replace(TILINGS[block_d], registers=None)
    shared_bytes = gpu.shared_memory_per_block_optin
    while (tiling.rows + 2 * tiling.stages * tiling.keys) * block_d * itemsize >= shared_bytes:
        tiling = replace(tiling, rows=64, warps=4, keys=tiling.keys // 2)
    return tiling


def can_specialise(call: Call) -> bool:
    """Whether the warp-specialised kernel covers this call, whatever its lengths."""
    variant = call.variant
    return (
        hardware(call.q.device).major == 9
        and triton.__version__.startswith("3.6.")  # Gluon's interface changes between releases
        and padded(call.value_dim) == 128
        and call.cache.dtype == torch.float8_e4m3fn
        and call.q_scale is not None
        and not (variant.window or variant.chunk or variant.softcap)
        and variant.sinks is None
    )


def launch(call: Call, out: Tensor) -> None:
    shared = variant_arguments(call)
    cache, kv_heads, block_d = call.cache, shared["KV_HEADS"], shared["BLOCK_D"]
    # A 16-bit Q meets 16-bit tiles, which hold every fp8 value exactly.
    dtype = call.q.dtype if call.q_scale is None else cache.dtype
    gpu = hardware(out.device)
    tiling = _tiling(block_d, dtype.itemsize, gpu)
    tiles = ceil_div(call.max_seq_len, tiling.keys)
    rows, both = call.max_query_len * shared["GROUP"], can_specialise(call)
    long_rows = rows if both and call.max_query_len >= LONG_QUERIES else 0
    q, indices = call.q, (call.cu_seqlens_q.dtype, call.seq_lens.dtype)
    new = both and is_new("prefill", q.device, q.dtype, q.shape[1:], q.stride(), kv_heads, indices)
    elements = kv_heads * tiles * tiling.keys * block_d
    step = min(len(call.seq_lens), max(1, SCRATCH_BYTES // (2 * elements * dtype.itemsize)), 65535)
    # Heads run side by side while their tiles fit in the L2 cache together, else one at a time.
    heads_at_once = kv_heads if 2 * elements * dtype.itemsize < gpu.L2_cache_size else 1
    k_tiles = torch.empty(step * elements // block_d, block_d, dtype=dtype, device=cache.device)
    v_tiles = torch.empty_like(k_tiles).view(-1, tiling.keys)
    for start in range(0, len(call.seq_lens), step):
        table, lengths = call.block_table[start : start + step], call.seq_lens[start : start + step]
        starts = call.cu_seqlens_q[start:]
        gather_tiles[(tiles * kv_heads, len(lengths))](
            cache, table, starts, lengths, k_tiles, v_tiles, table.stride(0), *cache.stride()[:3],
            tiles, shared["window"], shared["chunk"], KV_HEADS=kv_heads,
            HEAD_DIM=shared["HEAD_DIM"], PAGE=cache.shape[2], BLOCK_N=tiling.keys, BLOCK_D=block_d,
        )  # fmt: skip
        arguments = shared | {"out_ptr": out, "cu_seqlens_ptr": starts, "seq_lens_ptr": lengths}
        arguments |= {"tiles": tiles, "heads_at_once": heads_at_once}
        if long_rows or new:
            from . import specialised

            specialised.launch(k_tiles, v_tiles, long_rows, len(lengths), arguments)
        if not long_rows or new:
            _prefill[(ceil_div(rows - long_rows, tiling.rows) * kv_heads, len(lengths))](
                k_tiles=TensorDescriptor.from_tensor(k_tiles, [tiling.keys, block_d]),
                v_tiles=TensorDescriptor.from_tensor(v_tiles, [block_d, tiling.keys]),
                **arguments, LOCAL=bool(call.variant.window or call.variant.chunk),
                BLOCK_M=tiling.rows, BLOCK_N=tiling.keys,
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
            )  # fmt: skip


@triton.jit
def _attend_tiles(
    acc: Value, total: Value, base: Value, top: Value, q: Value,
    k_tiles: Value, v_tiles: Value, origin: Value, start: Value, end: Value,
    positions: Value, firsts: Value, scale: Value, softcap: Value,
    MASKED: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[Value, Value, Value, Value]:  # fmt: skip
    """Add a run of tiles to the running sums: `acc` of weighted values, `total` of weights."""
    for tile in range(start, end):
        k = k_tiles.load([(origin + tile) * BLOCK_N, 0])
        scores, factor = cap_scores(tl.dot(q, k.T), scale, softcap)
        if MASKED:
            keys = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            visible = keys <= positions[:, None]
            if firsts is not None:
                visible &= keys >= firsts[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        p, carry, base, top = weigh(scores, tl.max(scores, 1), factor, base, top)
        rounded = p.to(q.dtype)
        # On the diagonal a few keys may take all the weight, so their rounding must cancel in
        # the normaliser. Further back it averages out, and the conversion is not worth its time.
        total = total * carry + tl.sum(rounded.to(tl.float32) if MASKED else p, 1)
        if q.dtype.is_fp8():
            rounded = interleave_keys(rounded)
        v = v_tiles.load([(origin + tile) * q.shape[1], 0])
        # Two levels: Hopper's fp8 units accumulate in less than float32, and drift if left to
        # carry the sum from tile to tile.
        acc = tl.fma(acc, carry[:, None], tl.dot(rounded, v.T))
    return acc, total, base, top


@triton.jit(do_not_specialize=UNSPECIALISED)
def _prefill(
    q_ptr: Value, k_tiles: Value, v_tiles: Value, out_ptr: Value,
    cu_seqlens_ptr: Value, seq_lens_ptr: Value, sinks_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value,
    q_scale_stride: Value, k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value, tiles: Value, heads_at_once: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, LOCAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One block of rows. The query heads that share a KV head are packed into the same block."""
    sequence = tl.program_id(1)
    kv_head, block, first_token, queries = locate_block(
        cu_seqlens_ptr, heads_at_once, KV_HEADS, GROUP, BLOCK_M
    )
    if block < 0:
        return
    cached = tl.load(seq_lens_ptr + sequence).to(tl.int32) - queries
    rows, d = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token = (first_token + rows // GROUP).to(tl.int64)[:, None]
    head = kv_head * GROUP + rows % GROUP
    real = (rows < queries * GROUP)[:, None] & (d < HEAD_DIM)
    q_ptr += token * q_token_stride + head.to(tl.int64)[:, None] * q_head_stride + d
    q, q_scale = round_query(tl.load(q_ptr, real, 0.0), q_scale_ptr, kv_head * q_scale_stride)
    scale = softmax_scale * q_scale * tl.load(k_scale_ptr + kv_head * k_scale_stride)

    lowest = cached + block * BLOCK_M // GROUP
    highest = cached + tl.minimum((block * BLOCK_M + BLOCK_M - 1) // GROUP, queries - 1)
    positions = tl.minimum(cached + rows // GROUP, highest)
    origin = (sequence * KV_HEADS + kv_head) * tiles
    acc, total = tl.zeros([BLOCK_M, BLOCK_D], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    base, top = total + NO_SCORE, total + NO_SCORE
    # Only the tiles at the window's edge and on the diagonal need a mask.
    inner, diagonal = 0, lowest // BLOCK_N
    firsts = first_visible(positions, window, chunk) if LOCAL else None
    if LOCAL:
        inner = tl.minimum(tl.cdiv(first_visible(highest, window, chunk), BLOCK_N), diagonal)
        acc, total, base, top = _attend_tiles(
            acc, total, base, top, q, k_tiles, v_tiles, origin,
            first_visible(lowest, window, chunk) // BLOCK_N, inner,
            positions, firsts, scale, softcap, True, BLOCK_N,
        )  # fmt: skip
    acc, total, base, top = _attend_tiles(
        acc, total, base, top, q, k_tiles, v_tiles, origin, inner, diagonal,
        positions, firsts, scale, softcap, False, BLOCK_N,
    )  # fmt: skip
    acc, total, base, top = _attend_tiles(
        acc, total, base, top, q, k_tiles, v_tiles, origin, diagonal, highest // BLOCK_N + 1,
        positions, firsts, scale, softcap, True, BLOCK_N,
    )  # fmt: skip

    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + head).to(tl.float32) * LOG2E - (base - 8.0))
    out = acc * (tl.load(v_scale_ptr + kv_head * v_scale_stride) / total)[:, None]
    out_ptr += (token * (KV_HEADS * GROUP) + head[:, None]) * HEAD_DIM + d
    tl.store(out_ptr, out.to(out_ptr.dtype.element_ty), real)
