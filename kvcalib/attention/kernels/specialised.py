"""Prefill on Hopper, in Gluon: one warp loads tiles, and two or three warpgroups share them.

That spares the L2 cache. The warpgroups drift apart, so that one's softmax overlaps another's
products. A program stays on its multiprocessor and takes one block of rows after another, so that a
block's first tiles arrive while the last block is still at work.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .block import Block, Shape, barrier, keys_seen, load_query, place_rows, shape_of, tiles_seen
from .common import NO_SCORE, UNSPECIALISED, Prepared, Value, round_query
from .gather import Gathered, regroup_channels
from .ring import Ring, in_shared_memory, load_tiles, new_ring, post_note, read_note, send_no_tiles
from .softmax import add_sinks, locate_block
from .warpgroup import CHANNELS, ROWS, attend_tiles, by_row, new_ones, pass_over, product_layout

COALESCED = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))


class Specialised:
    def __init__(self, settings: dict[str, Any], multiprocessors: int) -> None:
        # The sums of a wider V leave registers for only two warpgroups.
        warpgroups, registers = (3, 128) if settings["BLOCK_V"] <= CHANNELS.value else (2, 168)
        settings = settings | {"BLOCK_M": warpgroups * ROWS.value}
        self._settings, self._multiprocessors = settings, multiprocessors
        keys = settings["BLOCK_N"]
        self._tiles = [keys, settings["BLOCK_K"]], [settings["BLOCK_V"], keys]
        self._layouts = [in_shared_memory(tile[1]) for tile in self._tiles]
        self._kernel = Prepared(_prefill, settings | shape_of(settings), maxnreg=registers)

    def __call__(self, gathered: Gathered, tensors: tuple[Tensor | None, ...]) -> None:
        k, v = map(TensorDescriptor.from_tensor, gathered[:2], self._tiles, self._layouts)
        blocks, sequences = gathered.blocks(self._settings), gathered.sequences
        programs = min(blocks * sequences, self._multiprocessors)
        self._kernel(
            programs, 1, *tensors, k, v, *gathered.places, gathered.tickets, blocks, sequences
        )


@gluon.constexpr_function
def _regrouped(columns: int) -> Any:
    """Where `regroup_channels` leaves a product's values, with each thread's eight in order."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]][: 5 + (columns > 64)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _deal_blocks(ring: Ring, batch: Value, source: Value, reach: Value, shape: Shape) -> None:
    """The loading warp: draw the ticket of a block, send that block with its tiles, and so on.

    Tickets number the `blocks` that the longest sequence has, over all KV heads, for each sequence.
    """
    tickets_ptr, cu_seqlens_ptr, seq_lens_ptr, blocks, sequences, heads_at_once = batch
    k_tiles, v_tiles, tiles = source
    step, ticket = 0, gl.atomic_add(tickets_ptr, 1, sem="relaxed")
    while ticket < blocks * sequences:
        sequence = ticket // blocks
        kv_head, number, first_token, queries = locate_block(
            cu_seqlens_ptr + sequence, ticket % blocks, blocks, heads_at_once,
            shape.KV_HEADS, shape.GROUP, shape.BLOCK_M,
        )  # fmt: skip
        length = gl.load(seq_lens_ptr + sequence).to(gl.int32)
        block = Block(kv_head, number * shape.BLOCK_M, first_token.to(gl.int32), queries, length)
        if number >= 0:
            start, end = tiles_seen(block, reach, shape)
            origin = (sequence * shape.KV_HEADS + kv_head) * tiles
            post_note(ring, step, block)
            for tile in range(start, end):
                load_tiles(ring, step, k_tiles, v_tiles, origin + tile)
                step += 1
        else:  # a sequence shorter than the longest: the rest of this round is empty too
            per_round = blocks // shape.KV_HEADS * heads_at_once
            gl.atomic_max(tickets_ptr, (ticket // per_round + 1) * per_round, sem="relaxed")
        ticket = gl.atomic_add(tickets_ptr, 1, sem="relaxed")
    post_note(ring, step, (0, 0, 0, 0, 0))
    send_no_tiles(ring, step)


@gluon.jit
def _next_block(ring: Ring, step: Value) -> Block:
    kv_head, first_row, first_token, queries, length = read_note(ring, step, 5)
    return Block(kv_head, first_row, first_token, queries, length)


@gluon.jit
def _stage_query(loaded: Value, q: Value, block: Block, scales: Value) -> Value:
    """Round a block's Q into shared memory. Returns the factor for its scores."""
    q_scale_ptr, q_scale_stride, k_scale_ptr, k_scale_stride, softmax_scale = scales
    rounded, q_scale = round_query(loaded, q_scale_ptr, block.kv_head * q_scale_stride)
    scale = softmax_scale * q_scale * gl.load(k_scale_ptr + block.kv_head * k_scale_stride)
    q.store(rounded)
    hopper.fence_async_shared()
    barrier()
    return scale


@gluon.jit
def _store_output(
    out_ptr: Value, out: Value, block: Block, row: Value, channel: Value, shape: Shape
) -> None:
    out = regroup_channels(out.to(out_ptr.dtype.element_ty))
    out = gl.convert_layout(out, _regrouped(out.shape[1]), assert_trivial=True)
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))[:, None]
    d = channel + gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    token, head, real = place_rows(block, rows, shape)
    out_ptr += (token * (shape.KV_HEADS * shape.GROUP) + head) * shape.OUT_DIM + d
    gl.store(out_ptr, out, real & (d < shape.V_DIM))


@gluon.jit
def _attend(
    ring: Ring, reach: Value, job: Value, softcap: Value, sinks_ptr: Value, shape: Shape,
    PART: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup: its part of each block that is dealt to this program."""
    query, scales, out_ptr, v_scale_ptr, v_scale_stride, queries, ones = job
    row: gl.constexpr = PART * ROWS
    width: gl.constexpr = min(ring.v.shape[1], CHANNELS)
    keys: gl.constexpr = shape.BLOCK_N
    each_row: gl.constexpr = gl.SliceLayout(1, product_layout(keys))
    q, step, block = queries.index(PART), 0, _next_block(ring, 0)
    scale = _stage_query(load_query(query, block, row, 0, q, shape, COALESCED), q, block, scales)
    while block.queries > 0:
        # Only the tiles at the window's edge and on the diagonal need a mask.
        first, last = tiles_seen(block, reach, shape)
        low_first, low_last = keys_seen(block, reach, row, shape)
        high_first, high_last = keys_seen(block, reach, row + ROWS - 1, shape)
        start, diagonal, end = low_first // keys, low_last // keys, high_last // keys + 1
        inner = gl.minimum((high_first + keys - 1) // keys, diagonal)
        rows = row + gl.arange(0, ROWS, each_row)
        firsts, lasts = keys_seen(block, reach, rows, shape)
        origin, nothing = step - first, gl.full([ROWS], NO_SCORE, gl.float32, each_row)
        acc = gl.zeros([ROWS, width], gl.float32, product_layout(width))
        sums = (acc, acc, gl.zeros([ROWS], gl.float32, each_row), nothing, nothing)
        run = (ring, origin, q, ones, scale)
        if shape.LOCAL:
            pass_over(ring, origin, first, start)
            sums = attend_tiles(sums, run, start, inner, softcap, firsts, lasts)
        sums = attend_tiles(sums, run, inner, diagonal, softcap, None, None)
        acc, upper, total, base, _top = attend_tiles(
            sums, run, diagonal, end, softcap, firsts if shape.LOCAL else None, lasts
        )
        pass_over(ring, origin, end, last)

        # The next block's Q is on its way while this one's output is scaled.
        step = origin + last
        following = _next_block(ring, step)
        upcoming = load_query(query, following, row, 0, q, shape, COALESCED)
        total = add_sinks(total, base, sinks_ptr, place_rows(block, rows, shape)[1])
        factor = by_row(gl.load(v_scale_ptr + block.kv_head * v_scale_stride) / total, acc)
        out = (acc * factor).to(out_ptr.dtype.element_ty)
        scale = _stage_query(upcoming, q, following, scales)
        _store_output(out_ptr, out, block, row, 0, shape)
        if ring.v.shape[1] > width:
            _store_output(out_ptr, upper * factor, block, row, width, shape)
        block = following


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _prefill(
    q_ptr: Value, out_ptr: Value, sinks_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value,
    k_tiles: Value, v_tiles: Value,
    cu_seqlens_ptr: Value, seq_lens_ptr: Value, tiles: Value, heads_at_once: Value,
    tickets_ptr: Value, blocks: Value, sequences: Value, shape: Shape,
    q_scale_stride: Value, k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value, head_dim: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
) -> None:  # fmt: skip
    width: gl.constexpr = k_tiles.block_shape[1]
    warpgroups: gl.constexpr = shape.BLOCK_M // ROWS
    queries = gl.allocate_shared_memory(gl.float8e4nv, [warpgroups, ROWS, width], k_tiles.layout)
    ones = new_ones(8, shape.BLOCK_N, COALESCED)
    stages: gl.constexpr = 3 if width > 128 else 4
    ring = new_ring(stages, [shape.BLOCK_N, width], [shape.BLOCK_V, shape.BLOCK_N], warpgroups)
    hopper.fence_async_shared()

    batch = (tickets_ptr, cu_seqlens_ptr, seq_lens_ptr, blocks, sequences, heads_at_once)
    reach = (window, chunk)
    job = (
        (q_ptr, q_token_stride, q_head_stride, head_dim),
        (q_scale_ptr, q_scale_stride, k_scale_ptr, k_scale_stride, softmax_scale),
        out_ptr, v_scale_ptr, v_scale_stride, queries, ones,
    )  # fmt: skip
    source = (k_tiles, v_tiles, tiles)
    if warpgroups == 3:
        gl.warp_specialize(
            [
                (_attend, (ring, reach, job, softcap, sinks_ptr, shape, 0)),
                (_attend, (ring, reach, job, softcap, sinks_ptr, shape, 1)),
                (_attend, (ring, reach, job, softcap, sinks_ptr, shape, 2)),
                (_deal_blocks, (ring, batch, source, reach, shape)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (ring, reach, job, softcap, sinks_ptr, shape, 0)),
                (_attend, (ring, reach, job, softcap, sinks_ptr, shape, 1)),
                (_deal_blocks, (ring, batch, source, reach, shape)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
