"""PyTorch's own attention, as the oracle for the problems of benchmarks/paged.py."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvcalib.attention import fp8

# The reference loses only the output's rounding; the kernels round P to fp8 as well.
TOLERANCE = {"cpu": 0.003, "cuda": 0.01}
_SCORES_AT_ONCE = 1 << 25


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
