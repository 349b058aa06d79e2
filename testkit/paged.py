"""Attention problems on a shuffled paged cache whose unused slots hold NaN, and their oracle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvcalib.attention import fp8, paged_attention, write_cache

# The reference loses only the output's rounding; the kernels round P to fp8 as well.
TOLERANCE = {"cpu": 0.003, "cuda": 0.01}
_SCORES_AT_ONCE = 1 << 25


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
        write(self.k, None if self.v is self.k else self.v, self.cache, self.slots, **scales)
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
    latent: bool = False,
    page: int = 16,
    order: str = "HND",
    per_head: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype = torch.float8_e4m3fn,
    seed: int = 0,
) -> Problem:
    """Q and K are drawn from N(0, 1) and V from N(1, 1), whose mean exposes a drifting sum.

    With `latent`, one tensor of `head_dim` channels is both K and V, under one scale.
    """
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
    entry = head_dim if latent else head_dim + v_head_dim
    cache = torch.full((blocks, *axes, entry), 0x7F, dtype=torch.uint8, device=device)
    q, k = normal(sum(queries), heads, head_dim), normal(sum(lengths), kv_heads, head_dim)
    v_scale = scale(0.023 if latent else 0.047)
    return Problem(
        q,
        k,
        k.add_(1) if latent else normal(sum(lengths), kv_heads, v_head_dim) + 1,
        (cache if order == "HND" else cache.transpose(1, 2)).view(cache_dtype),
        table,
        slots,
        queries,
        list(lengths),
        {"q_scale": scale(0.031), "k_scale": scale(0.023), "v_scale": v_scale},
    )


def pytorch_attention(problem, **variant):
    """PyTorch's own attention in float64, one sequence at a time, with no paging."""
    scales, dtype = problem.scales | variant, problem.cache.dtype
    q = problem.q
    if scales["q_scale"] is not None:
        q = fp8.dequantise(fp8.quantise_query(q, scales["q_scale"]), scales["q_scale"])
    k = fp8.dequantise(fp8.quantise(problem.k, scales["k_scale"], dtype), scales["k_scale"])
    v = fp8.dequantise(fp8.quantise(problem.v, scales["v_scale"], dtype), scales["v_scale"])
    parts = (q.split(problem.queries), k.split(problem.lengths), v.split(problem.lengths))
    out = torch.cat([one_sequence(*part, **variant) for part in zip(*parts, strict=True)])
    return out[..., : variant.get("latent_dim")]


def one_sequence(q, k, v, window=None, chunk=None, softcap=None, sinks=None, **rest):
    scale = rest.get("softmax_scale") or q.shape[-1] ** -0.5
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    keys = torch.arange(len(k), device=q.device)
    at = keys[len(k) - len(q) :, None]
    seen = (keys <= at) & (keys > at - (window or len(k)))
    seen &= keys // (chunk or len(k)) == at // (chunk or len(k))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    step = max(1, _SCORES_AT_ONCE // max(1, seen.numel()))
    parts = []
    for heads in (slice(start, start + step) for start in range(0, len(q), step)):
        own_sinks = None if sinks is None else sinks[heads]
        parts.append(some_heads(q[heads], k[heads], v[heads], seen, scale, softcap, own_sinks))
    return torch.cat(parts).transpose(0, 1)


def some_heads(q, k, v, seen, scale, softcap, sinks):
    scores = q @ k.mT * scale
    bias = softcap * torch.tanh(scores / softcap) - scores if softcap else torch.zeros_like(scores)
    bias = bias.masked_fill(~seen, -torch.inf)
    if sinks is not None:  # one more key, with a fixed score and no value
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return scaled_dot_product_attention(q, k, v, bias, scale=scale)
