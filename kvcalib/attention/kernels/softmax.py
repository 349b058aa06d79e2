"""What the two prefill kernels share: the order of their blocks, and the online softmax."""

import triton
import triton.language as tl

from .common import LOG2E, Value


@triton.jit
def locate_block(
    cu_seqlens_ptr: Value, index: Value, blocks: Value, heads_at_once: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[Value, Value, Value, Value]:  # fmt: skip
    """Of the `blocks` that a sequence may have over all KV heads, the one at `index`.

    Returns its KV head, its number, negative if there is no such block, and the sequence's queries.
    """
    per_round = blocks // KV_HEADS * heads_at_once
    kv_head = index // per_round * heads_at_once + index % heads_at_once
    order = index % per_round // heads_at_once
    first_token = tl.load(cu_seqlens_ptr)
    queries = (tl.load(cu_seqlens_ptr + 1) - first_token).to(tl.int32)
    # The longest rows start first, so that the short ones fill the end of the launch.
    return kv_head, (queries * GROUP + BLOCK_M - 1) // BLOCK_M - 1 - order, first_token, queries


@triton.jit
def weigh(
    scores: Value, peak: Value, factor: Value, base: Value, top: Value
) -> tuple[Value, Value, Value, Value]:
    """A tile's weights P, and the factor that brings the running sums to the same unit.

    That unit is 2**(base - 8), and `top` is the best logit so far. P is rounded relative to its own
    tile's `peak`, not the row's. Beside an attention sink, whole tiles of small weights would
    otherwise underflow fp8.
    """
    peak *= factor
    top = tl.maximum(top, peak)
    rebased = tl.maximum(peak, top - 40.0)
    carry = tl.exp2(base - rebased)
    return tl.exp2(scores * factor - (rebased - 8.0)[:, None]), carry, rebased, top


@triton.jit
def add_sinks(total: Value, base: Value, sinks_ptr: Value, head: Value) -> Value:
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + head).to(tl.float32) * LOG2E - (base - 8.0))
    return total
