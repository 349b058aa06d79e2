"""Decode: one query a sequence, its keys split among programs, then a merge.

Decode waits on memory, not on arithmetic, so it reads the pages where they lie and multiplies in
16 bits, which hold every fp8 value exactly and accumulate in true float32.
"""

from dataclasses import dataclass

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
HEADS_PER_PROGRAM = 16
_MERGED_CHANNELS = 32  # by one program


@dataclass(frozen=True)
class Tiling:
    keys: int
    warps: int
    stages: int
    programs_per_sm: int


# By padded head size, as measured on an H100; 512 as MLA's latent.
TILINGS = {
    32: Tiling(128, 4, 5, 4),
    64: Tiling(64, 4, 5, 4),
    128: Tiling(64, 2, 5, 2),
    256: Tiling(32, 4, 5, 2),
    512: Tiling(32, 4, 3, 2),
}


class _Plan:
    """The launch of every call that shares a `memo`."""

    def __init__(self, call: Call, out: Tensor) -> None:
        shared, gpu = shared_settings(call), hardware(out.device)
        tiling, (tokens, heads, v_dim) = TILINGS[shared["BLOCK_V"]], out.shape
        per_sequence = shared["KV_HEADS"] * ceil_div(shared["GROUP"], HEADS_PER_PROGRAM)
        self.programs = call.seq_lens.numel() * per_sequence
        self.keys_per_split = 2 * tiling.keys
        reach = min(shared["window"], shared["chunk"] or shared["window"])
        self.most_splits = min(
            gpu.multi_processor_count * tiling.programs_per_sm // self.programs,
            ceil_div(reach, self.keys_per_split),
            MAX_SPLITS,
        )
        self.floats_per_split = tokens * heads * (v_dim + 1)
        self.merge_grid = tokens * heads, ceil_div(v_dim, _MERGED_CHANNELS)
        # From Hopper on, the merge can be launched while the splits still run.
        overlap = gpu.major >= 9
        shared |= {"tokens": tokens, "BLOCK_M": HEADS_PER_PROGRAM, "BLOCK_N": tiling.keys}
        shared |= {"V_START": 0 if call.latent_dim else shared["K_DIM"], "OVERLAP": overlap}
        shared |= {"BLOCK_R": padded(shared["K_DIM"] - v_dim), "BLOCK_S": MAX_SPLITS}
        self.decode = Prepared(_decode, shared, num_warps=tiling.warps, num_stages=tiling.stages)
        self.merge = Prepared(_merge, shared | {"BLOCK_V": _MERGED_CHANNELS}, launch_pdl=overlap)
        # Both are compiled now, so that no later length has to wait for one.
        parts = out.new_empty(0, dtype=torch.float32)
        self.decode.compile(*_tensors(call, out), parts)
        self.merge.compile(parts, out, MAX_SPLITS)


def launch(call: Call, out: Tensor) -> None:
    plan = call.memo.get("decode") or call.memo.setdefault("decode", _Plan(call, out))
    splits = min(plan.most_splits, ceil_div(call.max_seq_len, plan.keys_per_split))
    if splits <= 1:
        plan.decode(plan.programs, 1, *_tensors(call, out), None)
    else:
        parts = out.new_empty(plan.floats_per_split * splits, dtype=torch.float32)
        plan.decode(plan.programs, splits, *_tensors(call, out), parts)
        plan.merge(*plan.merge_grid, parts, out, splits)


def _tensors(call: Call, out: Tensor) -> tuple[Tensor | None, ...]:
    pages = call.cache, call.block_table, call.cu_seqlens_q, call.seq_lens
    return shared_tensors(call, out) + pages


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
    block_stride: Value, head_stride: Value, slot_stride: Value, tokens: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
    V_START: tl.constexpr, K_DIM: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One split of one KV head, for up to BLOCK_M of its query heads.

    What K has beyond V's width is multiplied apart. For MLA, V is the start of K.
    """
    if OVERLAP:
        gdc_launch_dependents()
    head_blocks: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    member = tl.program_id(0) % head_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    kv_head = tl.program_id(0) // head_blocks % KV_HEADS
    sequence = (tl.program_id(0) // (head_blocks * KV_HEADS)).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    token = tl.load(cu_seqlens_ptr + sequence).to(tl.int64)
    length = tl.load(seq_lens_ptr + sequence).to(tl.int32)
    if tl.load(cu_seqlens_ptr + sequence + 1) == token:
        return
    head, d = kv_head * GROUP + member, tl.arange(0, BLOCK_V)[None, :]
    real = (member < GROUP)[:, None] & (d < V_DIM)
    q_ptr += token * q_token_stride + head.to(tl.int64)[:, None] * q_head_stride
    q, q_scale = _load_query(q_ptr + d, real, q_scale_ptr, kv_head * q_scale_stride)
    if K_DIM > V_DIM:
        r = V_DIM + tl.arange(0, BLOCK_R)[None, :]
        in_rest = r < K_DIM
        real_rest = (member < GROUP)[:, None] & in_rest
        q_rest, _ = _load_query(q_ptr + r, real_rest, q_scale_ptr, kv_head * q_scale_stride)
    scale = softmax_scale * q_scale * tl.load(k_scale_ptr + kv_head * k_scale_stride)

    first = first_visible(length - 1, window, chunk)
    share = tl.cdiv(tl.cdiv(length, BLOCK_N) - first // BLOCK_N, splits)
    start = first // BLOCK_N + split * share
    cache_ptr += kv_head.to(tl.int64) * head_stride
    table_ptr += sequence * table_stride
    # V is read as 16-bit pairs, which shared memory can transpose; bytes would go one at a time.
    # Its even and odd channels therefore sum apart.
    pair = tl.arange(0, BLOCK_V // 2)[None, :]
    even, total = tl.zeros([BLOCK_M, BLOCK_V // 2], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    odd, top = even, total + NO_SCORE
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
        logits = tl.where(live[None, :], scores * factor, -float("inf"))
        peak = tl.maximum(top, tl.max(logits, 1))
        carry = tl.exp2(top - peak)
        top = peak
        # In units of 2**-14, float16 keeps weights down to 2**-38 of the largest.
        p = tl.exp2(logits - (top - 14.0)[:, None])
        total = total * carry + tl.sum(p, 1)
        low = v.to(tl.uint8).to(k.dtype, bitcast=True).to(q.dtype)
        high = (v >> 8).to(tl.uint8).to(k.dtype, bitcast=True).to(q.dtype)
        even = tl.dot(p.to(q.dtype), low, even * carry[:, None])
        odd = tl.dot(p.to(q.dtype), high, odd * carry[:, None])

    acc = tl.interleave(even, odd)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head, (member < GROUP) & (split == 0), -float("inf"))
        sink = sink.to(tl.float32) * LOG2E
        peak = tl.maximum(top, sink)
        acc *= tl.exp2(top - peak)[:, None]
        total = total * tl.exp2(top - peak) + tl.exp2(sink - (peak - 14.0))
        top = peak
    v_scale = tl.load(v_scale_ptr + kv_head * v_scale_stride)
    out = acc * tl.where(total == 0, 0.0, v_scale / total)[:, None]  # a split may have no keys
    row = token * (KV_HEADS * GROUP) + head
    if splits == 1:
        tl.store(out_ptr + row[:, None] * V_DIM + d, out.to(out_ptr.dtype.element_ty), real)
    else:
        # `parts` holds every split's output, then every split's log-sum-exp.
        part = row * splits + split
        tl.store(parts_ptr + part[:, None] * V_DIM + d, out, real)
        sums_ptr = parts_ptr + tokens * splits * (KV_HEADS * GROUP * V_DIM)
        tl.store(sums_ptr + part, top + tl.log2(total), member < GROUP)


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
