"""Long prefill on Hopper, in Gluon: one warp loads tiles, and three warpgroups share them.

That is a third of the plain kernel's traffic from the L2 cache. The warpgroups drift apart, so that
one's softmax overlaps another's products.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .common import LOG2E, NO_SCORE, UNSPECIALISED, Value, ceil_div, round_query
from .gather import interleave_keys
from .softmax import locate_block, weigh

ROWS = gl.constexpr(64)  # of a warpgroup
BLOCK_M = gl.constexpr(3 * 64)
SIDE = gl.constexpr(128)  # a tile's keys, and its padded head size
# A warpgroup may stop two tiles before the last one does, and never frees those: keep this above 2.
STAGES = gl.constexpr(4)
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
EACH_ROW = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
COALESCED = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))


def launch(
    k_tiles: Tensor, v_tiles: Tensor, rows: int, sequences: int, arguments: dict[str, Any]
) -> None:
    arguments = {name: value for name, value in arguments.items() if name in _prefill.arg_names}
    k, v = (
        TensorDescriptor.from_tensor(x, [SIDE.value] * 2, TILE.value) for x in (k_tiles, v_tiles)
    )
    blocks = ceil_div(rows, BLOCK_M.value)
    _prefill[(blocks * arguments["KV_HEADS"], sequences)](k, v, **arguments, maxnreg=128)


@gluon.jit
def _load_tiles(ring: Value, k_tiles: Value, v_tiles: Value, origin: Value, end: Value) -> None:
    keys, values, _, filled, freed = ring
    for tile in range(end):
        stage = tile % STAGES
        mbarrier.wait(freed.index(stage), (tile // STAGES & 1) ^ 1)
        arrived, at = filled.index(stage), (origin + tile) * SIDE
        mbarrier.expect(arrived, 2 * SIDE * SIDE)
        tma.async_copy_global_to_shared(k_tiles, [at, 0], arrived, keys.index(stage))
        tma.async_copy_global_to_shared(v_tiles, [at, 0], arrived, values.index(stage))


@gluon.jit
def _start_product(a: Value, b: Value, LAYOUT: gl.constexpr) -> Value:
    """a · bᵀ, from zero: left to carry a sum from tile to tile, the fp8 units drift."""
    unused = gl.full([ROWS, b.shape[0]], 0, gl.float32, LAYOUT)
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _attend_tiles(
    sums: Value, ring: Value, q: Value, start: Value, end: Value,
    positions: Value, factor: Value,
) -> Value:  # fmt: skip
    """Add a run of tiles to the running sums, under the causal mask if `positions` are given."""
    acc, total, base, top = sums
    keys, values, ones, filled, freed = ring
    for tile in range(start, end):
        stage = tile % STAGES
        mbarrier.wait(filled.index(stage), tile // STAGES & 1)
        scores = hopper.warpgroup_mma_wait(0, [_start_product(q, keys.index(stage), PRODUCT)])
        if positions is not None:
            columns = gl.arange(0, SIDE, gl.SliceLayout(0, PRODUCT))[None, :]
            scores = gl.where(columns <= (positions - tile * SIDE)[:, None], scores, -float("inf"))
        p, carry, base, top = weigh(scores, gl.max(scores, 1), factor, base, top)
        p = interleave_keys(p.to(gl.float8e4nv))
        weighted = _start_product(_as_operand(p, PRODUCT), values.index(stage), PRODUCT)
        # The matrix units sum the weights too, which spares the busier units an addition a score.
        # Widening `p` to sum it instead gives NaN here: ptxas moves the rounding past that use.
        weights = _start_product(_as_operand(p, NARROW), ones, NARROW)
        weighted, weights = hopper.warpgroup_mma_wait(0, [weighted, weights])
        mbarrier.arrive(freed.index(stage))
        acc = gl.fma(acc, carry[:, None], weighted)
        total = gl.fma(total, carry, gl.convert_layout(gl.reduce(weights, 1, _either), EACH_ROW))
    return acc, total, base, top


@gluon.jit
def _either(a: Value, b: Value) -> Value:
    """Reduces equal values at no cost."""
    return a


@gluon.jit
def _as_operand(p: Value, LAYOUT: gl.constexpr) -> Value:
    return gl.convert_layout(p, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)


@gluon.jit
def _rows(
    first_row: Value, queries: Value, kv_head: Value,
    GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
) -> tuple[Value, Value, Value, Value]:  # fmt: skip
    """Token, head and channel of each element of a warpgroup's Q and output, and which are real."""
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
    d = gl.arange(0, SIDE, gl.SliceLayout(0, COALESCED))[None, :]
    token, head = (rows // GROUP).to(gl.int64), (kv_head * GROUP + rows % GROUP).to(gl.int64)
    return token, head, d, (rows < queries * GROUP) & (d < HEAD_DIM)


@gluon.jit
def _attend(
    ring: Value, job: Value, q: Value, first_row: Value,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's rows."""
    out_ptr, kv_head, queries, cached, factor, v_scale = job
    last = cached + queries - 1
    positions = gl.minimum(cached + (first_row + gl.arange(0, ROWS, EACH_ROW)) // GROUP, last)
    diagonal = gl.minimum(cached + first_row // GROUP, last) // SIDE
    end = gl.minimum(cached + (first_row + ROWS - 1) // GROUP, last) // SIDE + 1
    nothing = gl.full([ROWS], NO_SCORE, gl.float32, EACH_ROW)
    total = gl.zeros([ROWS], gl.float32, EACH_ROW)
    sums = (gl.zeros([ROWS, SIDE], gl.float32, PRODUCT), total, nothing, nothing)
    sums = _attend_tiles(sums, ring, q, 0, diagonal, None, factor)
    acc, total, _, _ = _attend_tiles(sums, ring, q, diagonal, end, positions, factor)
    out = (acc * (v_scale / total)[:, None]).to(out_ptr.dtype.element_ty)
    token, head, d, real = _rows(first_row, queries, kv_head, GROUP, HEAD_DIM)
    out_ptr += (token * (KV_HEADS * GROUP) + head) * HEAD_DIM + d
    gl.store(out_ptr, gl.convert_layout(out, COALESCED), real)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _prefill(
    k_tiles: Value, v_tiles: Value, q_ptr: Value, out_ptr: Value,
    cu_seqlens_ptr: Value, seq_lens_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value,
    q_scale_stride: Value, k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value, tiles: Value, heads_at_once: Value,
    softmax_scale: Value, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
) -> None:  # fmt: skip
    sequence = gl.program_id(1)
    kv_head, block, first_token, queries = locate_block(
        cu_seqlens_ptr, heads_at_once, KV_HEADS, GROUP, BLOCK_M
    )
    if block < 0:
        return
    cached, first_row = gl.load(seq_lens_ptr + sequence).to(gl.int32) - queries, block * BLOCK_M
    q_ptr += first_token.to(gl.int64) * q_token_stride
    out_ptr += first_token.to(gl.int64) * (KV_HEADS * GROUP * HEAD_DIM)
    q = gl.allocate_shared_memory(gl.float8e4nv, [3, ROWS, SIDE], TILE)
    for part in gl.static_range(3):
        token, head, d, real = _rows(first_row + part * ROWS, queries, kv_head, GROUP, HEAD_DIM)
        rows = gl.load(q_ptr + token * q_token_stride + head * q_head_stride + d, real, 0.0)
        rows, q_scale = round_query(rows, q_scale_ptr, kv_head * q_scale_stride)
        q.index(part).store(rows)
    factor = softmax_scale * q_scale * gl.load(k_scale_ptr + kv_head * k_scale_stride) * LOG2E
    v_scale = gl.load(v_scale_ptr + kv_head * v_scale_stride)

    keys = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, SIDE, SIDE], TILE)
    values = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, SIDE, SIDE], TILE)
    ones = gl.full([8, SIDE], 0x38, gl.int8, COALESCED).to(gl.float8e4nv, bitcast=True)  # 1.0
    ones = gl.allocate_shared_memory(gl.float8e4nv, [8, SIDE], TILE, ones)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(freed.index(stage), count=3)
    hopper.fence_async_shared()

    ring = (keys, values, ones, filled, freed)
    job = (out_ptr, kv_head, queries, cached, factor, v_scale)
    origin = (sequence * KV_HEADS + kv_head) * tiles
    end = (cached + gl.minimum((first_row + BLOCK_M - 1) // GROUP, queries - 1)) // SIDE + 1
    gl.warp_specialize(
        [
            (_attend, (ring, job, q.index(0), first_row, KV_HEADS, GROUP, HEAD_DIM)),
            (_attend, (ring, job, q.index(1), first_row + ROWS, KV_HEADS, GROUP, HEAD_DIM)),
            (_attend, (ring, job, q.index(2), first_row + 2 * ROWS, KV_HEADS, GROUP, HEAD_DIM)),
            (_load_tiles, (ring, k_tiles, v_tiles, origin, end)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[160, 160, 24],
    )
