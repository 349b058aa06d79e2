"""A warpgroup's work on each tile, in the specialised kernel."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .common import Value, cap_scores
from .ring import Ring, free_stage, in_shared_memory, wait_for_tiles
from .softmax import weigh
from .weights import quick_weights, round_weights

ROWS = gl.constexpr(64)  # of a warpgroup
CHANNELS = gl.constexpr(128)  # the most of V in one product
# `score if bits & bit else -inf`. In plain Gluon, ptxas would not join the tests.
_KEEP_IF_SET = gl.constexpr(
    "{.reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.u32 p, t, 0;"
    " selp.f32 $0, $1, 0fFF800000, p;}"
)


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def new_ones(COUNT: gl.constexpr, KEYS: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    """Weighed as if they were values, they give the sum of the weights."""
    ones = gl.full([COUNT, KEYS], 0x38, gl.int8, LAYOUT).to(gl.float8e4nv, bitcast=True)  # 1.0
    return gl.allocate_shared_memory(gl.float8e4nv, [COUNT, KEYS], in_shared_memory(KEYS), ones)


@gluon.jit
def _start_product(a: Value, b: Value) -> Value:
    """a · bᵀ, from zero: left to carry a sum from tile to tile, the fp8 units drift."""
    unused = gl.full([ROWS, b.shape[0]], 0, gl.float32, product_layout(b.shape[0]))
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_weighing(p: Value, b: Value) -> Value:
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(b.shape[0]), 4)
    return _start_product(gl.convert_layout(p, layout, assert_trivial=True), b)


@gluon.jit
def _either(a: Value, b: Value) -> Value:
    """Reduces equal values at no cost."""
    return a


@gluon.jit
def by_row(x: Value, like: Value) -> Value:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _bits_before(column: Value, KEYS: gl.constexpr) -> Value:
    """A thread holds two of every eight columns. One bit for each that is before this one."""
    column = gl.minimum(gl.maximum(column, 0), KEYS)
    count = (column >> 3) * 2 + gl.minimum(column & 7, 2)
    return ((1 << count.to(gl.int64)) - 1).to(gl.int32)


@gluon.jit
def _mask(scores: Value, tile: Value, firsts: Value, lasts: Value) -> Value:
    # A column is a thread's own offset plus a constant. Apart, they take no registers.
    keys: gl.constexpr = scores.shape[1]
    columns = gl.arange(0, keys, gl.SliceLayout(0, scores.type.layout))[None, :]
    offset, constant = tile * keys + (columns & 6), columns & ~6
    if firsts is None:
        scores = gl.where(constant <= lasts[:, None] - offset, scores, -float("inf"))
    else:  # one instruction tests several bits, where each score would take two comparisons
        bits = _bits_before(lasts[:, None] + 1 - offset, keys)
        bits &= ~_bits_before(firsts[:, None] - offset, keys)
        operands = [scores, bits, 1 << ((constant >> 3) * 2 + (constant & 1))]
        scores = gl.inline_asm_elementwise(_KEEP_IF_SET, "=f,f,r,r", operands, gl.float32, True, 1)
    return scores


@gluon.jit
def attend_tiles(
    sums: Value, run: Value, start: Value, end: Value, softcap: Value, firsts: Value, lasts: Value
) -> Value:
    """Add a run of tiles to the running sums: `acc` of weighted values, `total` of weights.

    Each row sees only the keys from its entry in `firsts` to that in `lasts`, if they are given.
    `upper` is as `acc`, for the channels that a wide V has beyond it.
    """
    acc, upper, total, base, top = sums
    ring, origin, q, ones, scale = run
    for tile in range(start, end):
        keys, values = wait_for_tiles(ring, origin + tile)
        scores = hopper.warpgroup_mma_wait(0, [_start_product(q, keys)])
        scores, factor = cap_scores(scores, scale, softcap)
        if lasts is not None:
            scores = _mask(scores, tile, firsts, lasts)
        p, carry, base, top = weigh(scores, gl.max(scores, 1), factor, base, top)
        width: gl.constexpr = acc.shape[1]
        if lasts is None:  # the shares that keep all units busy, as measured on an H100
            p = quick_weights(p, scores, factor, base, 96 if values.shape[0] > width else 48)
        else:  # the mask has left only the exp2 unit idle
            p = round_weights(p)
        if values.shape[0] > width:
            product = _start_weighing(p, values.slice(width, width))
            upper = gl.fma(upper, by_row(carry, acc), hopper.warpgroup_mma_wait(0, [product]))
        # The matrix units sum the weights too, which spares the busier units an addition a score.
        # Widening `p` to sum it instead gives NaN here: ptxas moves the rounding past that use.
        products = [_start_weighing(p, values.slice(0, width)), _start_weighing(p, ones)]
        weighted, weights = hopper.warpgroup_mma_wait(0, products)
        free_stage(ring, origin + tile)
        acc = gl.fma(acc, by_row(carry, acc), weighted)
        weights = gl.convert_layout(gl.reduce(weights, 1, _either), total.type.layout)
        total = gl.fma(total, carry, weights)
    return acc, upper, total, base, top


@gluon.jit
def pass_over(ring: Ring, origin: Value, start: Value, end: Value) -> None:
    """Tiles that only the other warpgroups' rows see."""
    for tile in range(start, end):
        wait_for_tiles(ring, origin + tile)
        free_stage(ring, origin + tile)
