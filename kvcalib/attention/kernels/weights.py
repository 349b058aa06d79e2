"""A tile's weights in fp8, most of them made without the exp2 unit, which is slow beside P·V.

Read as a bfloat16, the integer 128·x follows 2**x in straight lines from one power of two to the
next. Two such lines, half an octave apart, sum to within 1% of the curve. Rounded to fp8, that errs
by 2.7% rms, and a true exp2 by 2.65%. A weight under 2**-13 of its tile's best comes out too small.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .common import Value
from .gather import interleave_keys

_OCTAVE = gl.constexpr(128 * 2.0**-24)  # float16 holds n * 2**-24 as the integer n, up to 2048
# The octave of a tile's best weight: 2**8, as `weigh` has it, on e4m3's bias of 7. The sum comes
# half an octave below the upper line, and a line lies 0.0575 above the curve on average.
_BEST = gl.constexpr(8 + 7 + 0.5 - 0.0575)
_FOUR_WEIGHTS = gl.constexpr("""{
    .reg .b32 one, drop, share, sixteenth, a, b, lower_a, lower_b;
    mov.b32 one, 0x3c003c00;
    mov.b32 drop, 0x80c080c0;                       // -192, or an octave and a half
    mov.b32 share, 0x3eb53eb5;                      // 2**-1.5, as bfloat16
    mov.b32 sixteenth, 0x2c002c00;
    cvt.rn.relu.f16x2.f32 a, $2, $1;                // the upper line, as pairs of integers
    cvt.rn.relu.f16x2.f32 b, $4, $3;
    fma.rn.relu.f16x2 lower_a, a, one, drop;        // the lower line
    fma.rn.relu.f16x2 lower_b, b, one, drop;
    fma.rn.bf16x2 a, a, share, lower_a;             // their sum, read as floats
    fma.rn.bf16x2 b, b, share, lower_b;
    mul.rn.f16x2 a, a, sixteenth;                   // round off four bits, which leaves e4m3
    mul.rn.f16x2 b, b, sixteenth;
    prmt.b32 $0, a, b, 0x6420;
}""")


@gluon.jit
def _as_operand(x: Value) -> Value:
    layout: gl.constexpr = gl.DotOperandLayout(0, x.type.layout, 4)
    return gl.convert_layout(interleave_keys(x), layout, assert_trivial=True)


@gluon.jit
def round_weights(p: Value) -> Value:
    """In fp8, and in the order that P·V takes them."""
    return _as_operand(p).to(gl.float8e4nv)


@gluon.jit
def quick_weights(
    p: Value, scores: Value, factor: Value, base: Value, EXACT: gl.constexpr
) -> Value:
    """As `round_weights`, but only the first `EXACT` keys' are taken from `p`.

    The others are made from what `weigh` took and gave, and the compiler drops their exp2.
    """
    x = _as_operand(scores * (factor * _OCTAVE) + ((_BEST - base) * _OCTAVE)[:, None])
    made = gl.inline_asm_elementwise(_FOUR_WEIGHTS, "=r,f,f,f,f", [x], gl.int8, True, 4)
    keys = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return gl.where(keys < EXACT, round_weights(p), made.to(gl.float8e4nv, bitcast=True))
