"""Float32 attention on plain tensors: the definition that every other path is held to."""

import torch
from torch import Tensor

from .call import Variant

_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}


def exact_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, variant: Variant) -> Tensor:
    """Attend `q` [queries, heads, d], at `positions`, to one sequence's [keys, kv_heads, d]."""
    queries, heads, _ = q.shape
    kv_heads = k.shape[1]
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    # Positions given on the host spare a GPU two waits for each step of the loop.
    lowest, highest = variant.first_visible(positions).tolist(), positions.tolist()
    positions = positions.to(q.device, non_blocking=True)
    firsts = variant.first_visible(positions)
    out = q.new_empty(queries, heads, v.shape[2], dtype=torch.float32)
    step = max(1, _SCORES_AT_ONCE.get(q.device.type, 1 << 20) // (heads * len(k)))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        low, high = min(lowest[rows]), max(highest[rows]) + 1
        at = torch.arange(low, high, device=q.device)
        hidden = (at > positions[rows, None]) | (at < firsts[rows, None])
        grouped = q[rows].float().transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
        scores = (grouped * variant.softmax_scale) @ keys[:, :, low:high]
        weights = _softmax(scores.view(heads, -1, high - low), hidden, variant)
        mixed = weights.reshape(kv_heads, -1, high - low) @ values[:, low:high]
        out[rows] = mixed.view(heads, -1, v.shape[2]).transpose(0, 1)
    return out


def _softmax(scores: Tensor, hidden: Tensor, variant: Variant) -> Tensor:
    if variant.softcap is not None:
        scores = torch.tanh(scores / variant.softcap) * variant.softcap
    scores.masked_fill_(hidden, -torch.inf)
    if variant.sinks is None:
        return scores.softmax(-1)
    sinks = variant.sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
