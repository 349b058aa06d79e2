"""The ring of stages in shared memory through which one warp hands tiles to the warpgroups.

A step counts the tiles that have gone through it. With a block's first tile goes a note of which
block that is.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .common import Value

_NOTE = gl.constexpr(8)  # the most numbers in one

start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6


class Ring(NamedTuple):
    k: Value
    v: Value
    notes: Value
    filled: Value
    freed: Value


@gluon.constexpr_function
def in_shared_memory(row_bytes: int, bits: int = 8) -> Any:
    return gl.NVMMASharedLayout(min(row_bytes, 128), element_bitwidth=bits)


@gluon.jit
def new_ring(STAGES: gl.constexpr, K: gl.constexpr, V: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """`K` and `V` are the shapes of a stage's two tiles."""
    keys = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, K[0], K[1]], in_shared_memory(K[1]))
    values = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, V[0], V[1]], in_shared_memory(V[1]))
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = gl.allocate_shared_memory(gl.int32, [STAGES * _NOTE, 1], plain)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(freed.index(stage), count=READERS)
    return Ring(keys, values, notes, filled, freed)


@gluon.jit
def _place(ring: Ring, step: Value) -> tuple[Value, Value]:
    """A step's stage, and the parity of its lap."""
    stages: gl.constexpr = ring.k.shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % stages).to(gl.int32), (step // stages & 1).to(gl.int32)


@gluon.jit
def wait_for_room(ring: Ring, step: Value) -> Value:
    stage, lap = _place(ring, step)
    mbarrier.wait(ring.freed.index(stage), lap ^ 1)
    return stage


@gluon.jit
def post_note(ring: Ring, step: Value, numbers: Value) -> None:
    """The warpgroups see it once this step's tiles have arrived."""
    stage = wait_for_room(ring, step)
    for n in gl.static_range(len(numbers)):
        number = gl.full([1], numbers[n], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        ring.notes.index(stage * _NOTE + n).store(number)


@gluon.jit
def load_tiles(ring: Ring, step: Value, k_tiles: Value, v_tiles: Value, tile: Value) -> None:
    stage = wait_for_room(ring, step)
    arrived = ring.filled.index(stage)
    mbarrier.expect(arrived, k_tiles.block_type.nbytes + v_tiles.block_type.nbytes)
    start_copy(k_tiles, [tile * k_tiles.block_shape[0], 0], arrived, ring.k.index(stage))
    start_copy(v_tiles, [tile * v_tiles.block_shape[0], 0], arrived, ring.v.index(stage))


@gluon.jit
def send_no_tiles(ring: Ring, step: Value) -> None:
    """For the last note, which names no block."""
    mbarrier.arrive(ring.filled.index(wait_for_room(ring, step)))


@gluon.jit
def _wait_until_filled(ring: Ring, step: Value) -> Value:
    stage, lap = _place(ring, step)
    mbarrier.wait(ring.filled.index(stage), lap)
    return stage


@gluon.jit
def read_note(ring: Ring, step: Value, COUNT: gl.constexpr) -> Value:
    stage, numbers = _wait_until_filled(ring, step), ()
    for n in gl.static_range(COUNT):
        number = ring.notes.index(stage * _NOTE + n).load(gl.BlockedLayout([1], [32], [4], [0]))
        numbers += (gl.max(number, 0),)  # type: ignore[assignment]
    return numbers


@gluon.jit
def wait_for_tiles(ring: Ring, step: Value) -> tuple[Value, Value]:
    stage = _wait_until_filled(ring, step)
    return ring.k.index(stage), ring.v.index(stage)


@gluon.jit
def free_stage(ring: Ring, step: Value) -> None:
    stage, _ = _place(ring, step)
    mbarrier.arrive(ring.freed.index(stage))
