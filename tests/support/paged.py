"""Random attention problems on a shuffled paged cache whose unused slots hold NaN."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from kvcalib.attention import paged_attention, write_cache


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@dataclass
class Problem:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cache: torch.Tensor
    table: torch.Tensor
    slots: torch.Tensor
    queries: list
    lengths: list
    scales: dict

    def write(self, write=write_cache):
        scales = {name: self.scales[name] for name in ("k_scale", "v_scale")}
        write(self.k, self.v, self.cache, self.slots, **scales)
        return self

    def arguments(self):
        def int32(values):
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

    def attend(self, attend=paged_attention, **changes):
        return attend(**self.arguments() | changes)


def make_problem(
    device,
    lengths,
    queries=None,
    *,
    heads=4,
    kv_heads=2,
    head_dim=64,
    page=16,
    order="HND",
    per_head=False,
    dtype=torch.bfloat16,
    cache_dtype=torch.float8_e4m3fn,
    seed=0,
):
    """Q and K are drawn from N(0, 1) and V from N(1, 1), whose mean exposes a drifting sum."""
    queries = list(lengths if queries is None else queries)
    random = torch.Generator(device).manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=random, device=device, dtype=dtype)

    def scale(value):
        return value * (1 + 0.37 * torch.arange(kv_heads if per_head else 1, device=device))

    width = -(-max(lengths) // page)
    blocks = len(lengths) * width
    table = torch.randperm(blocks, generator=random, device=device).view(-1, width).int()
    every_slot = (table[..., None].long() * page + torch.arange(page, device=device)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(every_slot, lengths, strict=True)])
    axes = (kv_heads, page) if order == "HND" else (page, kv_heads)
    cache = torch.full((blocks, *axes, 2 * head_dim), 0x7F, dtype=torch.uint8, device=device)
    return Problem(
        normal(sum(queries), heads, head_dim),
        normal(sum(lengths), kv_heads, head_dim),
        normal(sum(lengths), kv_heads, head_dim) + 1,
        (cache if order == "HND" else cache.transpose(1, 2)).view(cache_dtype),
        table,
        slots,
        queries,
        list(lengths),
        {"q_scale": scale(0.031), "k_scale": scale(0.023), "v_scale": scale(0.047)},
    )
