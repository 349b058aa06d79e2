"""Decode: one query a sequence, its keys split among programs, then a merge.

Decode waits on memory, not on arithmetic, so it reads the pages where they lie and multiplies in
16 bits, which hold every fp8 value exactly and accumulate in true float32. Sequences whose
block table is one row, expanded, share their reads: they are the steps of one decode.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvcalib.attention.call import Call

from .common import (
    LOG2E,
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
    tile_offsets,
)

MAX_SPLITS = 128
_MERGES = {8: 512, MAX_SPLITS: 32}  # for up to so many splits, the channels that a program merges


@dataclass(frozen=True)
class Tiling:
    keys: int
    warps: int
    stages: int
    programs_per_sm: int
    rows: int = 16


# By padded head size, as measured on an H100; 512 as MLA's latent.
TILINGS = {
    32: Tiling(128, 4, 5, 4),
    64: Tiling(64, 4, 5, 4),
    128: Tiling(64, 4, 5, 2),
    256: Tiling(32, 4, 5, 2),
    512: Tiling(32, 4, 3, 2),
}


def launch(call: Call, out: Tensor) -> None:
    if "decode" not in call.memo:
        tiling = TILINGS[padded(call.value_dim)]
        group, share_pages = call.q.shape[1] // call.cache.shape[1], not call.block_table.stride(0)
        steps = max(tiling.rows // group, 1) if share_pages else 1
        call.memo["decode"] = Plan(call, out, [call.cache], _decode, tiling, STEPS=steps)
    call.memo["decode"].launch(call, out, [call.cache])


class Plan:
    """The launch of every call that shares a `memo`, on a kernel that splits the keys.

    `pages` are the arguments through which that kernel reads the cache.
    """

    def __init__(
        self, call: Call, out: Tensor, pages: list[Any], kernel: Any, tiling: Tiling, **own: Any
    ) -> None:
        shared, gpu = shared_settings(call) | own, hardware(out.device)
        (tokens, heads, v_dim), sequences = out.shape, call.seq_lens.numel()
        self._all_kv_heads = ceil_div(sequences, shared.get("STEPS", 1)) * shared["KV_HEADS"]
        self._group = shared["GROUP"]
        self._tiling, self._room = tiling, gpu.multi_processor_count * tiling.programs_per_sm
        self._reach = min(shared["window"], shared["chunk"] or shared["window"])
        self._rows, self._v_dim = tokens * heads, v_dim
        # From Hopper on, the merge can be launched while the splits still run.
        overlap = gpu.major >= 9
        shared |= {"tokens": tokens, "sequences": sequences, "OVERLAP": overlap}
        shared |= {"BLOCK_M": tiling.rows, "BLOCK_N": tiling.keys}
        shared |= {"BLOCK_R": padded(shared["K_DIM"] - v_dim)}
        self._attend = Prepared(kernel, shared, num_warps=tiling.warps, num_stages=tiling.stages)
        # All are compiled now, so that no later length has to wait for one.
        parts = out.new_empty(0, dtype=torch.float32)
        self._attend.compile(*_tensors(call, out, pages), parts)
        self._merges = []
        for most, channels in _MERGES.items():
            sizes = {"BLOCK_S": most, "BLOCK_V": min(channels, shared["BLOCK_V"])}
            merge = Prepared(_merge, shared | sizes, launch_pdl=overlap)
            merge.compile(parts, out, MAX_SPLITS)
            self._merges.append((most, ceil_div(v_dim, channels), merge))

    def launch(self, call: Call, out: Tensor, pages: list[Any]) -> None:
        blocks = ceil_div(call.max_query_len * self._group, self._tiling.rows)
        programs, keys = self._all_kv_heads * blocks, min(call.max_seq_len, self._reach)
        splits = min(self._room // programs, ceil_div(keys, 2 * self._tiling.keys), MAX_SPLITS)
        if splits <= 1:
            return self._attend(programs, 1, *_tensors(call, out, pages), None)
        parts = out.new_empty(self._rows * (self._v_dim + 1) * splits, dtype=torch.float32)
        self._attend(programs, splits, *_tensors(call, out, pages), parts)
        _, per_row, merge = self._merges[splits > self._merges[0][0]]
        merge(self._rows, per_row, parts, out, splits)


def _tensors(call: Call, out: Tensor, pages: list[Any]) -> tuple[object, ...]:
    return *shared_tensors(call, out), *pages, call.block_table, call.cu_seqlens_q, call.seq_lens


@triton.jit
def _load_query(q_ptr: Value, mask: Value, scale_ptr: Value, offset: Value) -> tuple[Value, Value]:
    q, scale = round_query(tl.load(q_ptr, mask, 0.0), scale_ptr, offset)
    if q.dtype.is_fp8():
        q = q.to(tl.float16)
    return q, scale


@triton.jit(do_not_specialize=UNSPECIALISED)
def _decode(
    q_ptr: Value, out_ptr: Value, sinks_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value,
    cache_ptr: Value, table_ptr: Value, cu_seqlens_ptr: Value, seq_lens_ptr: Value,
    parts_ptr: Value,
    q_scale_stride: Value, k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value, table_stride: Value,
    block_stride: Value, head_stride: Value, slot_stride: Value, tokens: Value, sequences: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
    V_START: tl.constexpr, K_DIM: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """One split of one KV head, for up to BLOCK_M of its query heads, of STEPS sequences.

    What K has beyond V's width is multiplied apart. For MLA, V is the start of K.
    """
    if OVERLAP:
        gdc_launch_dependents()
    head_blocks: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    member = tl.program_id(0) % head_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    kv_head = tl.program_id(0) // head_blocks % KV_HEADS
    sequence = (tl.program_id(0) // (head_blocks * KV_HEADS)).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    k_scale = tl.load(k_scale_ptr + kv_head * k_scale_stride)
    v_scale = tl.load(v_scale_ptr + kv_head * v_scale_stride)
    if STEPS == 1:
        token = tl.load(cu_seqlens_ptr + sequence).to(tl.int64)
        # Without a query there are no keys either. An early return would hold up the loads below.
        has_query = tl.load(cu_seqlens_ptr + sequence + 1) > token
        length = tl.where(has_query, tl.load(seq_lens_ptr + sequence), 0).to(tl.int32)
        is_row, first = (member < GROUP) & has_query, first_visible(length - 1, window, chunk)
    else:
        own = sequence * STEPS + member // GROUP
        is_row, member = (member < STEPS * GROUP) & (own < sequences), member % GROUP
        token = tl.load(cu_seqlens_ptr + own, is_row, 0).to(tl.int64)
        is_row &= tl.load(cu_seqlens_ptr + own + 1, is_row, 0) > token
        lengths = tl.load(seq_lens_ptr + own, is_row, 0).to(tl.int32)
        firsts, length = first_visible(lengths - 1, window, chunk), tl.max(lengths)
        first = tl.min(tl.where(is_row, firsts, length))
    head, d = kv_head * GROUP + member, tl.arange(0, BLOCK_V)[None, :]
    real = is_row[:, None] & (d < V_DIM)
    q_ptr += (token * q_token_stride + head.to(tl.int64) * q_head_stride)[:, None]
    q, q_scale = _load_query(q_ptr + d, real, q_scale_ptr, kv_head * q_scale_stride)
    if K_DIM > V_DIM:
        r = V_DIM + tl.arange(0, BLOCK_R)[None, :]
        in_rest = r < K_DIM
        real_rest = is_row[:, None] & in_rest
        q_rest, _ = _load_query(q_ptr + r, real_rest, q_scale_ptr, kv_head * q_scale_stride)
    scale = softmax_scale * q_scale * k_scale

    share = tl.cdiv(tl.cdiv(length, BLOCK_N) - first // BLOCK_N, splits)
    start = first // BLOCK_N + split * share
    cache_ptr += kv_head.to(tl.int64) * head_stride
    table_ptr += sequence * table_stride
    # V is read as 16-bit pairs, which shared memory can transpose; bytes would go one at a time.
    # Its even and odd channels therefore sum apart.
    pair = tl.arange(0, BLOCK_V // 2)[None, :]
    even = tl.zeros([BLOCK_M, BLOCK_V // 2], tl.float32)
    odd, top = even, tl.full([BLOCK_M], NO_SCORE, tl.float32)
    # A tile's keys are spread over the warps, so their weights are summed only at the end.
    totals = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for tile in range(start, tl.minimum(start + share, tl.cdiv(length, BLOCK_N))):
        positions = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        live = (positions >= first) & (positions < length)
        offsets = tile_offsets(table_ptr, tile, live, block_stride, slot_stride, PAGE, BLOCK_N)
        entry = cache_ptr + offsets[:, None]
        k = tl.load(entry + d, live[:, None] & (d < V_DIM), 0.0)
        pairs_ptr = (entry + V_START).to(tl.pointer_type(tl.uint16))
        v = tl.load(pairs_ptr + pair, live[:, None] & (pair < V_DIM // 2), 0)
        scores = tl.dot(q, k.to(q.dtype).T)
        if K_DIM > V_DIM:
            k_rest = tl.load(entry + r, live[:, None] & in_rest, 0.0)
            scores = tl.dot(q_rest, k_rest.to(q.dtype).T, scores)
        scores, factor = cap_scores(scores, scale, softcap)
        seen = live[None, :]
        if STEPS > 1:
            seen = (positions[None, :] >= firsts[:, None]) & (positions[None, :] < lengths[:, None])
        logits = tl.where(seen, scores * factor, -float("inf"))
        peak = tl.maximum(top, tl.max(logits, 1))
        carry = tl.exp2(top - peak)
        top = peak
        # In units of 2**-14, float16 keeps weights down to 2**-38 of the largest.
        p = tl.exp2(logits - (top - 14.0)[:, None])
        totals = totals * carry[:, None] + p
        low, high = even_and_odd(v, k.dtype)
        even = tl.dot(p.to(q.dtype), low.to(q.dtype), even * carry[:, None])
        odd = tl.dot(p.to(q.dtype), high.to(q.dtype), odd * carry[:, None])

    row = token * (KV_HEADS * GROUP) + head
    sums_ptr = parts_ptr + tokens * splits * (KV_HEADS * GROUP * V_DIM)
    factor = finish_rows(sums_ptr, tl.sum(totals, 1), top - 14.0, sinks_ptr, head, row, is_row)
    out = tl.interleave(even, odd) * (factor * v_scale)[:, None]
    store_rows(out_ptr, parts_ptr, out, row[:, None], d, real, V_DIM)


@triton.jit
def even_and_odd(pairs: Value, DTYPE: tl.constexpr) -> tuple[Value, Value]:
    """The two fp8 values in each 16 bits, at an instruction for every four."""
    pick: tl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
    even, odd = tl.inline_asm_elementwise(pick, "=r,=r,r,r", [pairs], (tl.int8, tl.int8), True, 4)
    return even.to(DTYPE, bitcast=True), odd.to(DTYPE, bitcast=True)


@triton.jit
def finish_rows(
    sums_ptr: Value, total: Value, unit: Value, sinks_ptr: Value, head: Value, row: Value,
    is_row: Value,
) -> Value:  # fmt: skip
    """The factor that normalises a split whose weights sum to `total` * 2**`unit`.

    The merge gets the logarithm of that sum, in which the first split counts the sink.
    """
    split, splits, carry = tl.program_id(1), tl.num_programs(1), 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head, is_row & (split == 0), -float("inf"))
        sink = sink.to(tl.float32) * LOG2E
        peak = tl.maximum(unit, sink)
        carry = tl.exp2(unit - peak)
        total, unit = total * carry + tl.exp2(sink - peak), peak
    tl.store(sums_ptr + row * splits + split, unit + tl.log2(total), is_row & (splits > 1))
    return tl.where(total == 0, 0.0, carry / total)  # a split may have no keys


@triton.jit
def store_rows(
    out_ptr: Value, parts_ptr: Value, out: Value, row: Value, d: Value, real: Value,
    V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` holds every split's output, then every split's log-sum-exp."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    if splits == 1:
        tl.store(out_ptr + row * V_DIM + d, out.to(out_ptr.dtype.element_ty), real)
    else:
        tl.store(parts_ptr + (row * splits + split) * V_DIM + d, out, real)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _merge(
    parts_ptr: Value, out_ptr: Value, splits: Value,
    V_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    if OVERLAP:
        gdc_wait()
    row, d = tl.program_id(0), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    part, used = row * splits + tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S) < splits
    sums_ptr = parts_ptr + tl.num_programs(0) * splits * V_DIM
    sums = tl.load(sums_ptr + part, used, -float("inf"))
    mask = used[:, None] & (d < V_DIM)[None, :]
    parts = tl.load(parts_ptr + part[:, None] * V_DIM + d[None, :], mask, 0.0)
    weights = tl.exp2(sums - tl.max(sums, 0))
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + row * V_DIM + d, out.to(out_ptr.dtype.element_ty), d < V_DIM)
