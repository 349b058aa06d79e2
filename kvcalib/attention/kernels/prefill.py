"""Prefill: gather the pages into tiles once, then run flash attention on fp8 tensor cores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvcalib.attention.call import Call
from kvcalib.attention.limits import WIDEST_IN_PREFILL

from .common import (
    NO_SCORE,
    UNSPECIALISED,
    Prepared,
    Value,
    cap_scores,
    ceil_div,
    first_visible,
    hardware,
    padded,
    round_query,
    shared_settings,
    shared_tensors,
)
from .gather import Gathered, gather_tiles, interleave_keys
from .softmax import add_sinks, locate_block, weigh

# A ragged batch is padded to its longest sequence, so large ones go a few sequences at a time.
SCRATCH_BYTES = 1 << 30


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
    512: Tiling(128, 64, 8, 2),
}
TILING_16_BIT = Tiling(128, 128, 8, 2)


def _tiling(block_d: int, itemsize: int, gpu: Any) -> Tiling:
    """The widest 16-bit tiles, and GPUs with less shared memory, take fewer keys at a time."""
    tiling = TILINGS[block_d] if itemsize == 1 else TILING_16_BIT
    tiling = tiling if gpu.major == 9 else replace(tiling, registers=None)
    shared_bytes = gpu.shared_memory_per_block_optin
    while (tiling.rows + 2 * tiling.stages * tiling.keys) * block_d * itemsize >= shared_bytes:
        tiling = replace(tiling, rows=64, warps=4, keys=tiling.keys // 2)
    return tiling


def launch(call: Call, out: Tensor, is_specialised: bool = False) -> None:
    """The sums of the widest V do not fit in the registers, so each half takes its own pass."""
    width = call.value_dim // ceil_div(call.value_dim, WIDEST_IN_PREFILL)
    for channel in range(0, call.value_dim, width):
        name = f"prefill {channel} {is_specialised}"
        if name not in call.memo:
            call.memo[name] = _Plan(call, channel, width, is_specialised)
        call.memo[name].launch(call, out[..., channel:] if channel else out)


class _Plan:
    """The launch of every call that shares a `memo`, for `width` of V's channels."""

    def __init__(self, call: Call, channel: int, width: int, is_specialised: bool) -> None:
        settings, self._gpu = shared_settings(call), hardware(call.q.device)
        settings |= {"V_DIM": width, "BLOCK_V": padded(width)}
        settings["V_START"] += channel
        self._widths = settings["BLOCK_K"], settings["BLOCK_V"]
        # A 16-bit Q meets 16-bit tiles, which hold every fp8 value exactly.
        self._dtype = call.q.dtype if call.q_scale is None else call.cache.dtype
        tiling = _tiling(settings["BLOCK_K"], self._dtype.itemsize, self._gpu)
        settings |= {"BLOCK_M": tiling.rows, "BLOCK_N": tiling.keys}
        self._keys, self._is_specialised = tiling.keys, is_specialised
        self._gather = Prepared(gather_tiles, settings)
        self._attend: Callable[[Gathered, tuple[Tensor | None, ...]], None]
        if is_specialised:
            from .specialised import Specialised

            self._attend = Specialised(settings, self._gpu.multi_processor_count)
        else:
            self._attend = _Plain(settings, tiling)

    def launch(self, call: Call, out: Tensor) -> None:
        cache, kv_heads, sequences = call.cache, call.cache.shape[1], call.seq_lens.numel()
        tiles = ceil_div(call.max_seq_len, self._keys)
        keys = kv_heads * tiles * self._keys
        sequence_bytes = keys * sum(self._widths) * self._dtype.itemsize
        step = min(sequences, max(1, SCRATCH_BYTES // sequence_bytes), 65535)
        # Heads run side by side while their tiles fit in the L2 cache together, else one at a time.
        heads_at_once = kv_heads if sequence_bytes < self._gpu.L2_cache_size else 1
        k, v = (cache.new_empty(step * keys, width, dtype=self._dtype) for width in self._widths)
        tickets = cache.new_empty(1, dtype=torch.int32) if self._is_specialised else None
        for start in range(0, sequences, step):
            table, starts = call.block_table[start:], call.cu_seqlens_q[start:]
            lengths, count = call.seq_lens[start:], min(step, sequences - start)
            self._gather(
                tiles * kv_heads, count, cache, table, starts, lengths, k, v, tickets, tiles
            )
            gathered = Gathered(
                k, v.view(-1, self._keys), tickets, count, call.max_query_len,
                (starts, lengths, tiles, heads_at_once),
            )  # fmt: skip
            self._attend(gathered, shared_tensors(call, out))


class _Plain:
    def __init__(self, settings: dict[str, Any], tiling: Tiling) -> None:
        self._settings = settings
        self._tiles = [tiling.keys, settings["BLOCK_K"]], [settings["BLOCK_V"], tiling.keys]
        self._kernel = Prepared(
            _prefill, settings,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip

    def __call__(self, gathered: Gathered, tensors: tuple[Tensor | None, ...]) -> None:
        k, v = map(TensorDescriptor.from_tensor, (gathered.k, gathered.v), self._tiles)
        blocks = gathered.blocks(self._settings)
        self._kernel(blocks, gathered.sequences, *tensors, k, v, *gathered.places)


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
        v = v_tiles.load([(origin + tile) * acc.shape[1], 0])
        # Two levels: Hopper's fp8 units accumulate in less than float32, and drift if left to
        # carry the sum from tile to tile.
        acc = tl.fma(acc, carry[:, None], tl.dot(rounded, v.T))
    return acc, total, base, top


@triton.jit(do_not_specialize=UNSPECIALISED)
def _prefill(
    q_ptr: Value, out_ptr: Value, sinks_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value,
    k_tiles: Value, v_tiles: Value,
    cu_seqlens_ptr: Value, seq_lens_ptr: Value, tiles: Value, heads_at_once: Value,
    q_scale_stride: Value, k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    LOCAL: tl.constexpr,
) -> None:  # fmt: skip
    """One block of rows. The query heads that share a KV head are packed into the same block."""
    sequence = tl.program_id(1)
    kv_head, block, first_token, queries = locate_block(
        cu_seqlens_ptr + sequence, tl.program_id(0), tl.num_programs(0), heads_at_once,
        KV_HEADS, GROUP, BLOCK_M,
    )  # fmt: skip
    if block < 0:
        return
    cached = tl.load(seq_lens_ptr + sequence).to(tl.int32) - queries
    rows, d = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    token = (first_token + rows // GROUP).to(tl.int64)[:, None]
    head = kv_head * GROUP + rows % GROUP
    real = (rows < queries * GROUP)[:, None]
    q_ptr += token * q_token_stride + head.to(tl.int64)[:, None] * q_head_stride + d
    q = tl.load(q_ptr, real & (d < K_DIM), 0.0)
    q, q_scale = round_query(q, q_scale_ptr, kv_head * q_scale_stride)
    scale = softmax_scale * q_scale * tl.load(k_scale_ptr + kv_head * k_scale_stride)

    lowest = cached + block * BLOCK_M // GROUP
    highest = cached + tl.minimum((block * BLOCK_M + BLOCK_M - 1) // GROUP, queries - 1)
    positions = tl.minimum(cached + rows // GROUP, highest)
    origin = (sequence * KV_HEADS + kv_head) * tiles
    acc, total = tl.zeros([BLOCK_M, BLOCK_V], tl.float32), tl.zeros([BLOCK_M], tl.float32)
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

    total, d = add_sinks(total, base, sinks_ptr, head), tl.arange(0, BLOCK_V)[None, :]
    out = acc * (tl.load(v_scale_ptr + kv_head * v_scale_stride) / total)[:, None]
    out_ptr += (token * (KV_HEADS * GROUP) + head[:, None]) * V_DIM + d
    tl.store(out_ptr, out.to(out_ptr.dtype.element_ty), real & (d < V_DIM))
