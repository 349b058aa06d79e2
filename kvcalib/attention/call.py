"""The arguments of an attention call, checked before anything is launched.

The checks read shapes, dtypes and strides only, so they never wait for the GPU. A decode step
can take less time than they do, so a call that is like an earlier one skips them.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .fp8 import FP8_DTYPES, QUERY_DTYPE

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CACHES = tuple(FP8_DTYPES.values())


@dataclass(frozen=True)
class Variant:
    """Everything that turns Q and K into attention weights, beyond causality.

    `bias` is one sequence's [heads or 1, queries, keys], added to its scores. Only the reference
    takes one.
    """

    softmax_scale: float
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def of(
        q: Tensor,
        softmax_scale: float | None,
        window: int | None,
        chunk: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> "Variant":
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)
        return Variant(scale, window, chunk, softcap, sinks)

    def __post_init__(self) -> None:
        for name in ("softmax_scale", "window", "chunk", "softcap"):
            value = getattr(self, name)
            if not (value is None or value > 0):
                raise ValueError(f"{name} must be positive, not {value}")

    def first_visible(self, positions: Tensor) -> Tensor:
        """The first key that a query at each position sees."""
        first = torch.zeros_like(positions)
        if self.window is not None:
            first = torch.maximum(first, positions - self.window + 1)
        if self.chunk is not None:
            first = torch.maximum(first, positions - positions % self.chunk)
        return first


@dataclass(slots=True)
class Call:
    """The arguments of `paged_attention`.

    `memo` is shared by the calls that differ only in their tensors' values and their two maxima.
    """

    q: Tensor
    cache: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    max_query_len: int
    max_seq_len: int
    q_scale: Tensor | None
    k_scale: Tensor
    v_scale: Tensor
    variant: Variant
    latent_dim: int | None = None
    v_head_dim: int | None = None
    memo: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        q, cache, table, own = self.q, self.cache, self.block_table, self.variant
        tensors = (q, cache, table, self.cu_seqlens_q, self.seq_lens, own.sinks)
        self.memo = _memo(
            *map(_layout, (*tensors, self.q_scale, self.k_scale, self.v_scale)),
            own.softmax_scale, own.window, own.chunk, own.softcap, self.latent_dim, self.v_head_dim,
        )  # fmt: skip
        if not self.memo:
            self._check_tensors()
            self.memo["checked"] = True
        batch, blocks = table.shape
        _require(
            0 <= self.max_query_len <= self.max_seq_len <= blocks * cache.shape[2],
            "need max_query_len <= max_seq_len <= the tokens that a row of block_table holds",
        )
        _require(q.shape[0] <= batch * self.max_query_len, "q exceeds batch * max_query_len tokens")

    def _check_tensors(self) -> None:
        q, cache, table, sinks = self.q, self.cache, self.block_table, self.variant.sinks
        _check_cache(cache, q_scale=self.q_scale, k_scale=self.k_scale, v_scale=self.v_scale)
        v_width = 0 if self.latent_dim is not None else self.v_head_dim or cache.shape[3] / 2
        _check_heads("q", q, cache, (*_FLOATS, QUERY_DTYPE), cache.shape[3] - v_width)
        heads, (_, kv_heads, _, entry) = q.shape[1], cache.shape
        _require(0 < self.value_dim <= entry, "latent_dim must be within a cache entry")
        if not heads or heads % kv_heads:
            raise ValueError(f"{heads} query heads do not divide among {kv_heads} KV heads")
        _require(q.dtype != QUERY_DTYPE or self.q_scale is not None, "an fp8 q needs its q_scale")
        _require(table.ndim == 2, "block_table must be [batch, blocks]")
        batch, blocks = table.shape
        _check_indices("block_table", table, (batch, blocks), cache)
        _check_indices("cu_seqlens_q", self.cu_seqlens_q, (batch + 1,), cache)
        _check_indices("seq_lens", self.seq_lens, (batch,), cache)
        if sinks is not None:
            _check_dtype("sinks", sinks, _FLOATS, cache)
            _require(
                sinks.shape == (heads,) and sinks.is_contiguous(),
                "sinks must be a contiguous [heads]",
            )

    @property
    def value_dim(self) -> int:
        return self.cache.shape[3] - self.q.shape[2] if self.latent_dim is None else self.latent_dim

    def new_output(self) -> Tensor:
        dtype = torch.bfloat16 if self.q.dtype == QUERY_DTYPE else self.q.dtype
        tokens, heads, _ = self.q.shape
        return self.q.new_empty((tokens, heads, self.value_dim), dtype=dtype)


def _layout(x: object) -> object:
    """All that the checks read of an argument, and all that a kernel is compiled for."""
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
    return type(x)


@lru_cache(maxsize=1024)
def _memo(*signature: object) -> dict[str, Any]:
    return {}


def check_write(
    k: Tensor, v: Tensor | None, cache: Tensor, slots: Tensor, k_scale: Tensor, v_scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an entry's two parts and the second's scale, so that a latent is written alike."""
    _check_cache(cache, k_scale=k_scale, v_scale=v_scale)
    if v is None:
        _check_heads("k", k, cache, _FLOATS, cache.shape[3])
        (k, v), v_scale = k.chunk(2, -1), k_scale
    _check_dtype("v", v, _FLOATS, cache)
    _check_heads("k", k, cache, _FLOATS, cache.shape[3] - v.shape[-1])
    _check_heads("v", v, cache, _FLOATS, v.shape[-1])
    if k.shape[:2] != v.shape[:2] or k.shape[1] != cache.shape[1]:
        raise ValueError(
            f"k and v must both be [tokens, {cache.shape[1]}, head_dim], as the cache's heads are"
        )
    _check_indices("slots", slots, k.shape[:1], cache)
    return k, v, v_scale


def _check_cache(cache: Tensor, **scales: Tensor | None) -> None:
    _check_dtype("cache", cache, _CACHES, cache)
    _require(
        cache.ndim == 4 and cache.stride(-1) == 1 and cache.numel() > 0,
        "cache must be [blocks, kv_heads, block_size, 2 * head_dim] with its last axis contiguous",
    )
    for name, scale in scales.items():
        if scale is not None:
            _check_dtype(name, scale, (torch.float32,), cache)
            if scale.shape != (1,) and scale.shape != cache.shape[1:2]:
                raise ValueError(f"{name} must be [1] or [kv_heads]")


def _check_heads(
    name: str, x: Tensor, cache: Tensor, dtypes: tuple[torch.dtype, ...], width: float
) -> None:
    _check_dtype(name, x, dtypes, cache)
    if x.ndim != 3 or x.shape[2] != width or x.stride(-1) != 1:
        raise ValueError(f"{name} must be [tokens, heads, {width:g}] with its last axis contiguous")


def _check_indices(name: str, x: Tensor, shape: tuple[int, ...], cache: Tensor) -> None:
    _check_dtype(name, x, (torch.int32, torch.int64), cache)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(x.shape)}")
    if shape[-1] > 1 and x.stride(-1) != 1:
        raise ValueError(f"the last axis of {name} must be contiguous")


def _check_dtype(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], cache: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in dtypes:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if x.device != cache.device:
        raise ValueError(f"{name} is on {x.device}, and the cache on {cache.device}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
