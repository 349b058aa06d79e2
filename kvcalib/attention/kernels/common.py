"""What the kernels share: scales, query rounding, visibility and page addressing."""

from functools import cache
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from kvcalib.attention.call import Call

# Any run-time argument of a kernel. Triton would take `int` to mean 32 bits, too few for a
# stride, and `float` to mean never None.
Value: TypeAlias = tl.tensor

LOG2E = tl.constexpr(1.4426950408889634)
# Stands for "no key yet". Unlike -inf, it can be subtracted from itself.
NO_SCORE = tl.constexpr(-1.0e30)
# For every launch. Triton 3.9 warns without it, and later releases no longer fuse a * b + c.
FUSE = {"enable_fp_fusion": True}
_NO_LIMIT = 1 << 30
_NO_HOOKS = (None, None, None)  # a profiler's metadata, and its calls before and after a launch


def padded(head_dim: int) -> int:
    """A tile's width: a power of two, and at least the 32 that an fp8 product needs."""
    return max(32, 1 << (head_dim - 1).bit_length())


@cache
def hardware(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


class Prepared:
    """A kernel with all but its leading arguments settled. It ignores those that it does not take.

    Triton's own launcher examines every argument on every call, which takes longer than a short
    kernel runs. So the leading arguments must always have the same dtypes and alignment.
    """

    def __init__(self, kernel: Any, settled: dict[str, Any], **options: object) -> None:
        self._kernel, self._options = kernel, options
        self._settled = {name: settled[name] for name in kernel.arg_names if name in settled}
        self._compiled: Any = None

    def compile(self, *leading: object) -> None:
        named = self._settled | self._options | FUSE
        self._compiled = self._kernel.warmup(*leading, **named, grid=(1,))
        self._device = driver.active.get_current_device()

    def __call__(self, columns: int, rows: int, *leading: object) -> None:
        if self._compiled is None:
            self.compile(*leading)
        kernel, stream = self._compiled, driver.active.get_current_stream(self._device)
        kernel.run(  # whose first look-up loads `function`
            columns, rows, 1, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS,
            *leading, *self._settled.values(),
        )  # fmt: skip


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def scale_stride(scale: Tensor | None) -> int:
    """Zero for a per-tensor scale, so that every head reads the same value."""
    return 0 if scale is None or scale.numel() == 1 else scale.stride(0)


def shared_tensors(call: Call, out: Tensor) -> tuple[Tensor | None, ...]:
    """The first arguments of every attention kernel."""
    return call.q, out, call.variant.sinks, call.q_scale, call.k_scale, call.v_scale


def shared_settings(call: Call) -> dict[str, Any]:
    """The arguments that follow from a call's layouts and variant alone."""
    variant, (_, kv_heads, page, _) = call.variant, call.cache.shape
    block_stride, head_stride, slot_stride, _ = call.cache.stride()
    return {
        "q_token_stride": call.q.stride(0),
        "q_head_stride": call.q.stride(1),
        "q_scale_stride": scale_stride(call.q_scale),
        "k_scale_stride": scale_stride(call.k_scale),
        "v_scale_stride": scale_stride(call.v_scale),
        "table_stride": call.block_table.stride(0),
        "block_stride": block_stride,
        "head_stride": head_stride,
        "slot_stride": slot_stride,
        "softmax_scale": variant.softmax_scale,
        "softcap": variant.softcap and float(variant.softcap),
        "window": min(variant.window or _NO_LIMIT, _NO_LIMIT),
        "chunk": variant.chunk and min(variant.chunk, _NO_LIMIT),
        "LOCAL": bool(variant.window or variant.chunk),
        "KV_HEADS": kv_heads,
        "GROUP": call.q.shape[1] // kv_heads,
        "PAGE": page,
        "K_DIM": call.q.shape[2],
        "V_DIM": call.value_dim,
        "OUT_DIM": call.value_dim,
        "V_START": 0 if call.latent_dim else call.q.shape[2],
        "BLOCK_K": padded(call.q.shape[2]),
        "BLOCK_V": padded(call.value_dim),
    }


# Arguments whose value or alignment must not trigger another compilation.
UNSPECIALISED = [
    "window", "chunk", "q_scale_stride", "k_scale_stride", "v_scale_stride", "table_stride",
    "q_scale_ptr", "k_scale_ptr", "v_scale_ptr", "table_ptr", "cu_seqlens_ptr", "seq_lens_ptr",
    "tiles", "splits", "tokens", "num_slots", "heads_at_once", "blocks", "sequences",
]  # fmt: skip


@triton.jit
def first_visible(position: Value, window: Value, chunk: Value) -> Value:
    return tl.maximum(position - window + 1, 0 if chunk is None else position - position % chunk)


@triton.jit
def to_fp8(x: Value, DTYPE: tl.constexpr) -> Value:
    limit: tl.constexpr = 448.0 if tl.float8e4nv == DTYPE else 57344.0
    return tl.clamp(x, -limit, limit, propagate_nan=tl.PropagateNan.ALL).to(DTYPE)


@triton.jit
def round_query(q: Value, scale_ptr: Value, offset: Value) -> tuple[Value, Value]:
    """Q as the matrix units get it, and the factor that restores its true size."""
    if scale_ptr is None:
        scale = 1.0
    else:
        scale = tl.load(scale_ptr + offset)
        if q.dtype != tl.float8e4nv:
            q = to_fp8(q.to(tl.float32) * tl.div_rn(1.0, scale), tl.float8e4nv)
    return q, scale


@triton.jit
def cap_scores(raw: Value, scale: Value, softcap: Value) -> tuple[Value, Value]:
    """Scores, and the positive factor that takes them to base-2 logits.

    Kept apart, the factor costs nothing: it joins the subtraction of the maximum as one FMA.
    """
    if softcap is None:
        factor = scale * LOG2E
    else:
        # The hardware's own tanh, good to 11 bits, which the engines use too.
        raw = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [raw * (scale / softcap)], tl.float32, True, 1
        )
        factor = softcap * LOG2E
    return raw, factor


@triton.jit
def tile_offsets(
    table_ptr: Value, tile: Value, live: Value, block_stride: Value, slot_stride: Value,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> Value:  # fmt: skip
    """Where each key of a tile starts in one head's cache, which may exceed 2**31 bytes."""
    n = tl.arange(0, BLOCK_N)
    if PAGE % BLOCK_N == 0:
        block = tl.load(table_ptr + tile // (PAGE // BLOCK_N)).to(tl.int64)
        offsets = block * block_stride + tile % (PAGE // BLOCK_N) * BLOCK_N * slot_stride
        offsets += n * slot_stride
    else:
        positions = (tile * BLOCK_N + n).to(tl.uint32)
        blocks = tl.load(table_ptr + positions // PAGE, live, 0).to(tl.int64)
        offsets = blocks * block_stride + (positions % PAGE).to(tl.int32) * slot_stride
    return offsets
