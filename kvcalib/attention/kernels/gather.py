"""Copy a paged cache into the tiles that prefill reads.

The fp8 matrix units need V with the keys contiguous, and the cache holds it the other way. Each
tile is read by many query blocks, so transposing it once into scratch beats doing so in the loop.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .common import UNSPECIALISED, Value, ceil_div, first_visible, tile_offsets


class Gathered(NamedTuple):
    """Some sequences' tiles. `places` are the arguments by which a kernel finds a block's."""

    k: Tensor
    v: Tensor
    tickets: Tensor | None
    sequences: int
    most_queries: int
    places: tuple[Tensor, Tensor, int, int]

    def blocks(self, settings: dict[str, Any]) -> int:
        """For the longest sequence, over all its KV heads."""
        rows = self.most_queries * settings["GROUP"]
        return int(ceil_div(rows, settings["BLOCK_M"]) * settings["KV_HEADS"])


@triton.jit
def interleave_keys(x: Value) -> Value:
    """Reorder each 16 columns from the way Q·K leaves them to the way P·V takes them.

    A thread gets columns 2t, 2t+1, 8+2t and 9+2t of Q·K, and must give four neighbours to P·V.
    With P and V reordered alike the sum is the same, and no value has to change threads.
    """
    rows: tl.constexpr = x.shape[0]
    keys: tl.constexpr = x.shape[1]
    return x.reshape(rows, keys // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, keys)


@triton.jit
def regroup_channels(x: Value) -> Value:
    """Reorder each 32 columns so that those which P·V leaves with one thread are neighbours.

    Done to V and again to the output, it cancels, and a thread stores 16 bytes at a time.
    """
    rows: tl.constexpr = x.shape[0]
    channels: tl.constexpr = x.shape[1]
    return x.reshape(rows, channels // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, channels)


@triton.jit(do_not_specialize=UNSPECIALISED)
def gather_tiles(
    cache_ptr: Value, table_ptr: Value, cu_seqlens_ptr: Value, seq_lens_ptr: Value,
    k_ptr: Value, v_ptr: Value, tickets_ptr: Value, tiles: Value, table_stride: Value,
    block_stride: Value, head_stride: Value, slot_stride: Value,
    window: Value, chunk: Value,
    KV_HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, V_START: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one tile: K as [keys, d] and V as [d, keys]. Unused slots, maybe NaN, become zero.

    With `tickets_ptr` the tiles are for the specialised kernel, whose count starts here at zero.
    """
    if tickets_ptr is not None:
        tl.store(tickets_ptr, 0, tl.program_id(0) + tl.program_id(1) == 0)
    tile, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence = tl.program_id(1).to(tl.int64)
    length = tl.load(seq_lens_ptr + sequence).to(tl.int32)
    queries = tl.load(cu_seqlens_ptr + sequence + 1) - tl.load(cu_seqlens_ptr + sequence)
    first = first_visible(length - queries.to(tl.int32), window, chunk)
    if (tile * BLOCK_N < length) & (tile >= first // BLOCK_N):
        n, d, e = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
        positions = tile * BLOCK_N + n
        live = (positions >= first) & (positions < length)
        table_ptr += sequence * table_stride
        offsets = tile_offsets(table_ptr, tile, live, block_stride, slot_stride, PAGE, BLOCK_N)
        entry = cache_ptr + head.to(tl.int64) * head_stride + offsets[:, None]
        k = tl.load(entry + d[None, :], live[:, None] & (d < K_DIM)[None, :], 0.0)
        v = tl.load(entry + V_START + e[None, :], live[:, None] & (e < V_DIM)[None, :], 0.0)
        if tickets_ptr is not None:
            v = regroup_channels(v)
        k, v = k.to(k_ptr.dtype.element_ty), v.to(v_ptr.dtype.element_ty).T
        if v.dtype.is_fp8():
            v = interleave_keys(v)
        base = ((sequence * KV_HEADS + head) * tiles + tile) * BLOCK_N
        tl.store(k_ptr + (base + n[:, None]) * BLOCK_K + d[None, :], k)
        tl.store(v_ptr + base * BLOCK_V + e[:, None] * BLOCK_N + n[None, :], v)
