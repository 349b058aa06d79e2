"""Random attention problems on a shuffled paged cache whose unused slots hold NaN."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvcalib.attention import fp8, paged_attention, write_cache

# The reference loses only the output's rounding; the kernels round P to fp8 as well.
TOLERANCE = {"cpu": 0.003, "cuda": 0.01}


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


def pytorch_attention(problem, **variant):
    """PyTorch's own attention in float64, one sequence at a time, with no paging."""
    scales, dtype = problem.scales | variant, problem.cache.dtype
    q = problem.q
    if scales["q_scale"] is not None:
        q = fp8.dequantise(fp8.quantise_query(q, scales["q_scale"]), scales["q_scale"])
    k = fp8.dequantise(fp8.quantise(problem.k, scales["k_scale"], dtype), scales["k_scale"])
    v = fp8.dequantise(fp8.quantise(problem.v, scales["v_scale"], dtype), scales["v_scale"])
    parts = (q.split(problem.queries), k.split(problem.lengths), v.split(problem.lengths))
    return torch.cat([one_sequence(*part, **variant) for part in zip(*parts, strict=True)])


def one_sequence(q, k, v, window=None, chunk=None, softcap=None, sinks=None, **rest):
    scale = rest.get("softmax_scale") or q.shape[-1] ** -0.5
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    keys = torch.arange(len(k), device=q.device)
    at = keys[len(k) - len(q) :, None]
    seen = (keys <= at) & (keys > at - (window or len(k)))
    seen &= keys // (chunk or len(k)) == at // (chunk or len(k))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * scale
    bias = softcap * torch.tanh(scores / softcap) - scores if softcap else torch.zeros_like(scores)
    bias = bias.masked_fill(~seen, -torch.inf)
    if sinks is not None:  # one more key, with a fixed score and no value
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(0, 1)
