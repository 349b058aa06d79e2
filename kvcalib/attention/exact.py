"""Float32 attention on plain tensors: the definition that every other path is held to."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .call import Variant

_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}
_LONG_SUM = 16384  # cuBLAS spreads one over the whole GPU, but not if it is in a batch
_LONG_ROW, _TILE = 1024, 256  # keys, and queries


def exact_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, variant: Variant) -> Tensor:
    """Attend `q` [queries, heads, d], at `positions`, to one sequence's [keys, kv_heads, d]."""
    is_plain = variant.softcap is None and variant.bias is None and variant.sinks is None
    if is_plain and q.device.type == "cpu" and len(k) > _LONG_ROW and len(q) >= _TILE:
        return _in_tiles(q.float(), k.float(), v.float(), positions, variant)
    queries, heads, _ = q.shape
    k, values = k.float(), v.float().transpose(0, 1)
    # Positions given on the host spare a GPU two waits for each step of the loop.
    lowest, highest = variant.first_visible(positions).tolist(), positions.tolist()
    positions = positions.to(q.device, non_blocking=True)
    out = q.new_empty(queries, heads, v.shape[2], dtype=torch.float32)
    step = max(1, _SCORES_AT_ONCE.get(q.device.type, 1 << 20) // (heads * len(k)))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        low, high = min(lowest[rows]), max(highest[rows]) + 1
        weights = attention_weights(q[rows], k[low:high], positions[rows], variant, low)
        out[rows] = ungroup(_weighted(weights, values[:, low:high]), heads)
    return out


def _in_tiles(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, variant: Variant) -> Tensor:
    """torch's own kernel keeps a long row's scores in a CPU's cache, which halves the time."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attend = partial(scaled_dot_product_attention, scale=variant.softmax_scale, enable_gqa=True)
    if positions.tolist() == list(range(k.shape[2])) and not variant.first_visible(positions).any():
        return attend(q, k, v, is_causal=True)[0].transpose(0, 1)
    parts = []
    for some, at in zip(q.split(_TILE, 2), positions[:, None].split(_TILE), strict=True):
        first = variant.first_visible(at)
        keys = torch.arange(int(first.min()), int(at.max()) + 1)
        seen = slice(int(keys[0]), int(keys[-1]) + 1)
        parts.append(attend(some, k[:, :, seen], v[:, :, seen], (first <= keys) & (keys <= at)))
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    if values.is_cuda and values.shape[1] >= _LONG_SUM:
        return torch.stack([head @ own for head, own in zip(weights, values, strict=True)])
    return weights @ values


def attention_weights(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    variant: Variant,
    first_key: int = 0,
    copies: Tensor | None = None,
) -> Tensor:
    """The softmax's output, as [kv_heads, group * queries, keys].

    With `copies`, [queries, keys], each key counts as so many.
    """
    (queries, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    scores = (group(q.float(), kv_heads) * variant.softmax_scale) @ k.float().permute(1, 2, 0)
    if variant.softcap is not None:
        scores = torch.tanh(scores / variant.softcap) * variant.softcap
    if variant.bias is not None:
        bias = variant.bias[:, positions, first_key : first_key + keys]
        scores = scores.view(heads, queries, keys) + bias
    at = torch.arange(first_key, first_key + keys, device=q.device)
    hidden = (at > positions[:, None]) | (at < variant.first_visible(positions)[:, None])
    scores = scores.view(heads, queries, keys)
    if copies is None:
        scores = scores.masked_fill_(hidden, -torch.inf)
    else:
        scores = scores + copies.log().masked_fill_(hidden, -torch.inf)
    if variant.sinks is not None:
        scores = torch.cat(
            [scores, variant.sinks.float()[:, None, None].expand(-1, queries, 1)], -1
        )
    return scores.softmax(-1)[..., :keys].reshape(kv_heads, -1, keys)


def group(x: Tensor, kv_heads: int) -> Tensor:
    """[queries, heads, d] to [kv_heads, group * queries, d]."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[2])


def ungroup(x: Tensor, heads: int) -> Tensor:
    return x.reshape(heads, -1, x.shape[2]).transpose(0, 1)
