"""Random attention problems on a shuffled paged cache whose unused slots hold NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kvcalib.attention import paged_attention, write_cache


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@dataclass
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    cache: Tensor
    table: Tensor
    slots: Tensor
    queries: list[int]
    lengths: list[int]
    scales: dict[str, Tensor]

    def write(self, write: Callable[..., None] = write_cache) -> "Problem":
        scales = {name: self.scales[name] for name in ("k_scale", "v_scale")}
        write(self.k, self.v, self.cache, self.slots, **scales)
        return self

    def arguments(self) -> dict[str, Any]:
        def int32(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.q.device)

        return self.scales | {
            "q": self.q,
            "cache": self.cache,
            "block_table": self.table,
            "cu_seqlens_q": int32([0, *accumulate(self.queries)]),
            "seq_lens": int32(self.lengths),
            "max_query_len": max(self.queries),
            "max_seq_len": max(self.lengths),
        }

    def attend(self, attend: Callable[..., Tensor] = paged_attention, **changes: Any) -> Tensor:
        return attend(**self.arguments() | changes)


def make_problem(
    device: str,
    lengths: Sequence[int],
    queries: Sequence[int] | None = None,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_head_dim: int | None = None,
    page: int = 16,
    order: str = "HND",
    per_head: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype = torch.float8_e4m3fn,
    seed: int = 0,
) -> Problem:
    """Q and K are drawn from N(0, 1) and V from N(1, 1), whose mean exposes a drifting sum."""
    queries = list(lengths if queries is None else queries)
    v_head_dim = v_head_dim or head_dim
    random = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=random, device=device, dtype=dtype)

    def scale(value: float) -> Tensor:
        return value * (1 + 0.37 * torch.arange(kv_heads if per_head else 1, device=device))

    width = -(-max(lengths) // page)
    blocks = len(lengths) * width
    table = torch.randperm(blocks, generator=random, device=device).view(-1, width).int()
    every_slot = (table[..., None].long() * page + torch.arange(page, device=device)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(every_slot, lengths, strict=True)])
    axes = (kv_heads, page) if order == "HND" else (page, kv_heads)
    cache = torch.full(
        (blocks, *axes, head_dim + v_head_dim), 0x7F, dtype=torch.uint8, device=device
    )
    return Problem(
        normal(sum(queries), heads, head_dim),
        normal(sum(lengths), kv_heads, head_dim),
        normal(sum(lengths), kv_heads, v_head_dim) + 1,
        (cache if order == "HND" else cache.transpose(1, 2)).view(cache_dtype),
        table,
        slots,
        queries,
        list(lengths),
        {"q_scale": scale(0.031), "k_scale": scale(0.023), "v_scale": scale(0.047)},
    )
