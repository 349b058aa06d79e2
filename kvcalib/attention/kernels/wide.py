"""MLA's latent and heads of 512 on Hopper, in Gluon: fp8 products, from the pages in place.

The fp8 units need V with the keys contiguous, unless it comes from registers, which only their
first operand can. So the output is summed transposed, as Vᵀ · Pᵀ, and one copy of a latent is both
K and V. A 16-bit Q, and with it P, goes in as two fp8 terms, which hold as many bits as bfloat16.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents

from kvcalib.attention.call import Call

from .block import Block, Shape, barrier, keys_seen, load_query, place_rows, shape_of, tiles_seen
from .common import NO_SCORE, UNSPECIALISED, Value, cap_scores, round_query, shared_settings
from .decode import Plan, Tiling, even_and_odd, finish_rows, store_rows
from .gather import interleave_keys
from .ring import free_stage, in_shared_memory, new_ring, start_copy, wait_for_room, wait_for_tiles
from .softmax import locate_block, weigh
from .warpgroup import by_row, new_ones

TILING = Tiling(keys=128, warps=8, stages=2, programs_per_sm=1, rows=64)
ROWS, KEYS, STAGES = map(gl.constexpr, (TILING.rows, TILING.keys, TILING.stages))
MAIN, REST = gl.constexpr(512), gl.constexpr(64)  # an entry's two parts, each a power of two
PANEL = gl.constexpr(128)  # channels that are copied together, and pairs of them in one product
FP8 = gl.constexpr(gl.float8e4nv)

BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [8, 1], [1, 0]))
STORED = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))
# Each of two warpgroups scores half of a tile's keys, and sums half of V's channels.
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 32]))
TOTALS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 8, 32]))

_SWIZZLES = {width: in_shared_memory(width) for width in (PANEL.value, REST.value)}
_IS_TRITON_3_6 = gl.constexpr(not hasattr(gl.shared_memory_descriptor, "reinterpret"))


def launch(call: Call, out: Tensor) -> None:
    # In either memory order, the cache is a matrix in which a page's keys are successive rows.
    cache, pitch = call.cache, call.cache.stride(2)
    run, size = math.gcd(cache.shape[2], TILING.keys), [cache.numel() // pitch, pitch]
    pages = [TensorDescriptor(cache, size, [pitch, 1], [run, n], s) for n, s in _SWIZZLES.items()]
    # A decode step of few heads fills only so many of a block's rows.
    heads = call.q.shape[1] if call.max_query_len == 1 else TILING.rows
    used = 16 if heads <= 16 else 32 if heads <= 32 else TILING.rows
    if (name := f"wide {used}") not in call.memo:
        settings = shared_settings(call) | {"BLOCK_M": TILING.rows, "BLOCK_N": TILING.keys}
        call.memo[name] = Plan(call, out, pages, _wide, TILING, USED=used, **shape_of(settings))
    call.memo[name].launch(call, out, pages)


@gluon.jit
def _view(tile: Value, DTYPE: gl.constexpr, SHAPE: gl.constexpr, WIDTH: gl.constexpr) -> Value:
    """In shared memory, a tile is one panel of `WIDTH` bytes after another."""
    layout: gl.constexpr = in_shared_memory(WIDTH, DTYPE.primitive_bitwidth)
    if _IS_TRITON_3_6:
        return tile._reinterpret(DTYPE, SHAPE, layout)
    else:
        return tile.reinterpret(DTYPE, SHAPE, layout)


@gluon.jit
def _copy_tiles(tiles: Value, pages: Value, shape: Shape, PAGE: gl.constexpr) -> None:
    """The loading warp. In place of a page that may not exist, it copies the nearest live one.

    Where V is not the start of K, it takes a step of its own.
    """
    ring, span, live = tiles
    panels, rests, table_ptr, block_rows, head_row, head_column = pages
    run: gl.constexpr = panels.block_shape[0]  # of keys, within a page
    runs: gl.constexpr = KEYS // run
    steps: gl.constexpr = 2 if shape.V_START else 1
    for step in range((span[1] - span[0]) * steps):
        rows: Value = ()
        for n in gl.static_range(runs):
            key = (span[0] + step // steps) * KEYS + n * run
            key = gl.minimum(gl.maximum(key, live[0]), live[1]) // run * run
            block = gl.load(table_ptr + key // PAGE).to(gl.int32)
            rows += (block * block_rows + head_row + key % PAGE,)
        stage, column = wait_for_room(ring, step), head_column + step % steps * shape.V_START
        arrived = ring.filled.index(stage)
        hopper.mbarrier.expect(arrived, KEYS * (MAIN + REST * (shape.K_DIM > MAIN)))
        main = _view(ring.k.index(stage), FP8, [MAIN // PANEL * runs, run, PANEL], PANEL)
        rest = _view(ring.v.index(stage), FP8, [runs, run, REST], REST)
        for n in gl.static_range(runs):
            for i in gl.static_range(MAIN // PANEL):
                start_copy(panels, [rows[n], column + i * PANEL], arrived, main.index(i * runs + n))
            if shape.K_DIM > MAIN:
                start_copy(rests, [rows[n], MAIN], arrived, rest.index(n))


@gluon.jit
def _clear_dead_keys(values: Value, tile: Value, live: Value) -> None:
    """Their slots may hold NaN, which a weight of zero would not hide."""
    if (tile * KEYS < live[0]) | (tile * KEYS + KEYS - 1 > live[1]):
        keys = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, WORDS))[:, None]
        for n in range(MAIN // PANEL):
            panel = _view(values, gl.int32, [MAIN // PANEL, KEYS, PANEL // 4], PANEL).index(n)
            panel.store(gl.where((keys >= live[0]) & (keys <= live[1]), panel.load(WORDS), 0))


@gluon.jit
def _terms(stack: Value, zero: Value) -> Value:
    first = stack.index(zero)
    return (first, stack.index(zero + 1)) if stack.shape[0] > 1 else (first,)


@gluon.jit
def _store_terms(x: Value, terms: Value) -> None:
    """The last term gets `x` rounded, and any before it what that rounding lost."""
    rounded = x.to(FP8)
    terms[len(terms) - 1].store(rounded)
    if len(terms) > 1:
        terms[0].store((x - rounded.to(gl.float32)).to(FP8))


@gluon.jit
def _stage_query(query: Value, block: Block, scale_ptr: Value, shape: Shape) -> Value:
    """The terms of Q's two parts in shared memory, and the factor that restores its true size."""
    terms: gl.constexpr = 2 if scale_ptr is None else 1
    main = gl.allocate_shared_memory(FP8, [terms, ROWS, MAIN], in_shared_memory(MAIN))
    rest = gl.allocate_shared_memory(FP8, [terms, ROWS, REST], in_shared_memory(REST))
    q = load_query(query, block, 0, 0, main.index(0), shape, BYTES)
    q_rest = load_query(query, block, 0, MAIN, rest.index(0), shape, BYTES)
    if scale_ptr is None:
        largest = gl.maximum(gl.max(gl.abs(q)), gl.max(gl.abs(q_rest))).to(gl.float32)
        scale = gl.exp2(gl.ceil(gl.log2(largest + 1e-20)) - 8.0)
        q, q_rest = q.to(gl.float32) * (1.0 / scale), q_rest.to(gl.float32) * (1.0 / scale)
    else:
        q, scale = round_query(q, scale_ptr, 0)
        q_rest, _ = round_query(q_rest, scale_ptr, 0)
    _store_terms(q, _terms(main, 0))
    _store_terms(q_rest, _terms(rest, 0))
    return main, rest, scale


@gluon.jit
def _multiply(pairs: Value, like: Value) -> Value:
    """The sum of each a · bᵀ, from zero: left to carry a sum from tile to tile, the units drift."""
    for n in gl.static_range(len(pairs)):
        a, b = pairs[n][0], pairs[n][1].permute((1, 0))
        like = hopper.warpgroup_mma(a, b, like, use_acc=n > 0, is_async=n < len(pairs) - 1)
    return like


@gluon.jit
def _mask(scores: Value, tile: Value, block: Block, reach: Value, shape: Shape) -> Value:
    first, _ = keys_seen(block, reach, ROWS - 1, shape)
    _, last = keys_seen(block, reach, 0, shape)
    if (tile * KEYS < first) | (tile * KEYS + KEYS - 1 > last):
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None]
        firsts, lasts = keys_seen(block, reach, rows, shape)
        # A column is a thread's own offset plus a constant. Apart, they take no registers.
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
        offset, constant = tile * KEYS + (columns & 0b1000110), columns & ~0b1000110
        is_seen = (constant >= firsts - offset) & (constant <= lasts - offset)
        scores = gl.where(is_seen, scores, -float("inf"))
    return scores


@gluon.jit
def _transposed(values: Value, HALF: gl.constexpr, SUMS: gl.constexpr) -> Value:
    """Half of Vᵀ, as its even and its odd channels: shared memory transposes only 16-bit pairs."""
    pairs = _view(values, gl.int16, [KEYS, MAIN // 2], PANEL).slice(HALF * PANEL, PANEL, 1)
    pairs = interleave_keys(pairs.permute((1, 0)).load(gl.DotOperandLayout(0, SUMS, 2)))
    pairs = gl.convert_layout(pairs, gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    return even_and_odd(pairs, FP8)


@gluon.jit
def _attend(
    tiles: Value, block: Block, reach: Value, job: Value, q_scale_ptr: Value, softcap: Value,
    sinks_ptr: Value, shape: Shape, USED: gl.constexpr,
) -> None:  # fmt: skip
    """Both warpgroups, in step. `weights` and `factors` pass from the scores to the sums."""
    ring, span, live = tiles
    query, out_ptr, parts_ptr, tokens, k_scale_ptr, v_scale_ptr, softmax_scale = job
    scale, v_scale = softmax_scale * gl.load(k_scale_ptr), gl.load(v_scale_ptr)
    staged, staged_rest, q_scale = _stage_query(query, block, q_scale_ptr, shape)
    weights = gl.allocate_shared_memory(FP8, [ROWS, KEYS], in_shared_memory(KEYS))
    factors = gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ones = new_ones(16, KEYS, BYTES)
    hopper.fence_async_shared()
    barrier()

    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, USED, 32])
    base = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    step, top, zero = 0, base, gl.zeros([PANEL, USED], gl.float32, SUMS)
    sums, totals = (zero, zero, zero, zero), gl.zeros([ROWS, 16], gl.float32, TOTALS)
    for tile in range(span[0], span[1]):
        entries, spare = wait_for_tiles(ring, step)
        # A zero that the compiler cannot see: it would keep all Q's addresses, and spill them.
        hidden = gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
        q, q_rest = _terms(staged, hidden), _terms(staged_rest, hidden)
        pairs: Value = ()
        for term in gl.static_range(len(q)):  # the small one first, or the sum would swallow it
            k = entries
            if term and not shape.V_START:  # likewise for a latent's, from one term to the next
                k = ring.k.index((step & 1) + (step >> 30))
            pairs += ((q[term], k),)
            if shape.K_DIM > MAIN:
                pairs += ((q_rest[term], _view(spare, FP8, [KEYS, REST], REST)),)
        scores = _multiply(pairs, gl.zeros([ROWS, KEYS], gl.float32, SCORES))
        if shape.V_START:
            free_stage(ring, step)
            step += 1
        scores, factor = cap_scores(scores, scale * q_scale, softcap)
        scores = _mask(scores, tile, block, reach, shape)
        p, carry, base, top = weigh(scores, gl.max(scores, 1), factor, base, top)
        if shape.V_START:
            entries, spare = wait_for_tiles(ring, step)
        # There is no other room for P's small term, and the rest of K has been used by now.
        terms = (spare, weights) if len(q) > 1 else (weights,)
        _store_terms(interleave_keys(p), terms)
        factors.store(carry)
        _clear_dead_keys(entries, tile, live)
        hopper.fence_async_shared()
        barrier()

        added = _multiply([(term, ones) for term in terms], totals)
        totals = totals * by_row(carry, totals) + added
        summed: Value = ()
        for half in gl.static_range(2):
            values = _transposed(entries, half, SUMS)
            for odd in gl.static_range(2):
                product = _multiply([(values[odd], term.slice(0, USED)) for term in terms], zero)
                carries = factors.slice(0, USED).load(gl.SliceLayout(0, SUMS))[None, :]
                summed += (gl.fma(sums[2 * half + odd], carries, product),)
        free_stage(ring, step)
        sums, step = summed, step + 1

    heads: gl.constexpr = shape.KV_HEADS * shape.GROUP
    total = gl.convert_layout(gl.max(totals, 1), base.type.layout)
    token, head, real = place_rows(block, gl.arange(0, ROWS, base.type.layout), shape)
    sums_ptr = parts_ptr + tokens * gl.num_programs(1) * (heads * shape.V_DIM)
    factor = finish_rows(sums_ptr, total, base - 8.0, sinks_ptr, head, token * heads + head, real)
    factors.store(factor * v_scale)
    factor = factors.slice(0, USED).load(gl.SliceLayout(0, SUMS))[None, :]
    rows = gl.arange(0, USED, gl.SliceLayout(1, STORED))[:, None]
    token, head, real = place_rows(block, rows, shape)
    for half in gl.static_range(2):
        out = gl.join(sums[2 * half] * factor, sums[2 * half + 1] * factor)
        out = gl.convert_layout(out.permute(1, 0, 2).reshape(USED, 2 * PANEL), STORED)
        d = half * 2 * PANEL + gl.arange(0, 2 * PANEL, gl.SliceLayout(0, STORED))[None, :]
        is_real = real & (d < shape.V_DIM)
        store_rows(out_ptr, parts_ptr, out, token * heads + head, d, is_real, shape.V_DIM)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _wide(
    q_ptr: Value, out_ptr: Value, sinks_ptr: Value,
    q_scale_ptr: Value, k_scale_ptr: Value, v_scale_ptr: Value, panels: Value, rests: Value,
    table_ptr: Value, cu_seqlens_ptr: Value, seq_lens_ptr: Value, parts_ptr: Value,
    k_scale_stride: Value, v_scale_stride: Value,
    q_token_stride: Value, q_head_stride: Value, head_dim: Value, table_stride: Value,
    tokens: Value, sequences: Value,
    softmax_scale: Value, softcap: Value, window: Value, chunk: Value,
    block_stride: gl.constexpr, head_stride: gl.constexpr, slot_stride: gl.constexpr,
    shape: Shape, PAGE: gl.constexpr, USED: gl.constexpr,
) -> None:  # fmt: skip
    """One split of the keys, for one block of rows. An fp8 Q comes with only one KV head."""
    gdc_launch_dependents()
    blocks = gl.num_programs(0) // sequences
    sequence = gl.program_id(0) // blocks
    length = gl.load(seq_lens_ptr + sequence).to(gl.int32)
    kv_head, number, first_token, queries = locate_block(
        cu_seqlens_ptr + sequence, gl.program_id(0) % blocks, blocks, 1,
        shape.KV_HEADS, shape.GROUP, ROWS,
    )  # fmt: skip
    if number < 0:
        return
    block, reach = Block(kv_head, number * ROWS, first_token, queries, length), (window, chunk)
    start, end = tiles_seen(block, reach, shape)
    share = gl.cdiv(end - start, gl.num_programs(1))
    start += gl.program_id(1) * share
    span = start, gl.minimum(start + share, end)
    live = keys_seen(block, reach, 0, shape)[0], length - 1  # keys that are surely in the cache
    table_ptr += sequence.to(gl.int64) * table_stride
    pages = (
        panels, rests, table_ptr, block_stride // slot_stride,
        kv_head * head_stride // slot_stride, kv_head * head_stride % slot_stride,
    )  # fmt: skip
    job = (
        (q_ptr, q_token_stride, q_head_stride, head_dim), out_ptr, parts_ptr, tokens,
        k_scale_ptr + kv_head * k_scale_stride, v_scale_ptr + kv_head * v_scale_stride,
        softmax_scale,
    )  # fmt: skip
    tiles = new_ring(STAGES, [KEYS, MAIN], [ROWS, KEYS], 1), span, live
    gl.warp_specialize(
        [
            (_attend, (tiles, block, reach, job, q_scale_ptr, softcap, sinks_ptr, shape, USED)),
            (_copy_tiles, (tiles, pages, shape, PAGE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
