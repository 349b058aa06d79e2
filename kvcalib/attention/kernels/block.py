"""A block of rows in the Gluon kernels: which queries it holds, and which keys they see.

A row is one query head of one token. The heads that share a KV head are packed together.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .common import Value, first_visible

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name on Triton 3.6


class Shape(NamedTuple):
    """What is fixed when the kernel is compiled."""

    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    K_DIM: gl.constexpr
    V_DIM: gl.constexpr
    V_START: gl.constexpr
    OUT_DIM: gl.constexpr
    LOCAL: gl.constexpr
    BLOCK_M: gl.constexpr
    BLOCK_N: gl.constexpr
    BLOCK_V: gl.constexpr


class Block(NamedTuple):
    """Some rows of one sequence and KV head. One of no queries ends the work."""

    kv_head: Value
    first_row: Value
    first_token: Value
    queries: Value
    length: Value


def shape_of(settings: dict[str, Any]) -> dict[str, Any]:
    """The further settings that a Gluon kernel takes."""
    shape = Shape(*(gl.constexpr(settings[name]) for name in Shape._fields))
    return {"shape": shape, "head_dim": settings["K_DIM"]}


@gluon.jit
def keys_seen(block: Block, reach: Value, row: Value, shape: Shape) -> tuple[Value, Value]:
    """The first and the last, for a row of the block. Rows past its end are as its last token."""
    token = gl.minimum((block.first_row + row) // shape.GROUP, block.queries - 1)
    last = block.length - block.queries + token
    return first_visible(last, reach[0], reach[1]) if shape.LOCAL else last * 0, last


@gluon.jit
def tiles_seen(block: Block, reach: Value, shape: Shape) -> tuple[Value, Value]:
    """The run of tiles that any row of a block sees."""
    first, _ = keys_seen(block, reach, 0, shape)
    _, last = keys_seen(block, reach, shape.BLOCK_M - 1, shape)
    return first // shape.BLOCK_N, last // shape.BLOCK_N + 1


@gluon.jit
def place_rows(block: Block, rows: Value, shape: Shape) -> tuple[Value, Value, Value]:
    """Each row's token and query head, and whether there is such a row."""
    rows += block.first_row
    token = (block.first_token + rows // shape.GROUP).to(gl.int64)
    head = block.kv_head * shape.GROUP + rows % shape.GROUP
    return token, head.to(gl.int64), rows < block.queries * shape.GROUP


@gluon.jit
def load_query(
    query: Value, block: Block, row: Value, CHANNEL: gl.constexpr, q: Value, shape: Shape,
    LAYOUT: gl.constexpr,
) -> Value:  # fmt: skip
    """As much of Q as `q` holds, from a row and a channel on."""
    q_ptr, token_stride, head_stride, head_dim = query
    rows = row + gl.arange(0, q.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    d = CHANNEL + gl.arange(0, q.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    token, head, real = place_rows(block, rows, shape)
    q_ptr += token * token_stride + head * head_stride + d
    if CHANNEL + q.shape[1] > shape.K_DIM:
        # Not K_DIM: ptxas 12.8 rounds padding that it knows to be zero into stray bytes, some NaN.
        real &= d < head_dim
    return gl.load(q_ptr, real, 0.0)
