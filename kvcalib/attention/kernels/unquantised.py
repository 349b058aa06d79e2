"""Attention in 16 bits, with no cache, for the variants that torch has no fused kernel for."""

import torch
from torch import Tensor

from kvcalib.attention.call import Call, Variant

from . import prefill


class _Uncached(Call):
    """Its cache holds K and V as they are, so the checks of an fp8 one do not apply."""

    def __post_init__(self) -> None:
        self.memo = {}


def attend(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    """All are [rows, tokens, heads, dim]. Each token is a page of its own."""
    (rows, tokens), one = q.shape[:2], q.new_ones(1, dtype=torch.float32)
    slots = torch.arange(rows * tokens + 1, dtype=torch.int32, device=q.device)
    call = _Uncached(
        q.flatten(0, 1).contiguous(), torch.cat([k, v], -1).flatten(0, 1)[:, :, None],
        slots[:-1].view(rows, tokens), slots[::tokens].contiguous(), slots.new_full([rows], tokens),
        tokens, tokens, None, one, one, variant,
    )  # fmt: skip
    out = call.new_output()
    prefill.launch(call, out)
    return out.view(rows, tokens, *out.shape[1:])
