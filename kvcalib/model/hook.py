"""Take over a model's attention through transformers' attention and mask interfaces."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..attention.call import Variant
from ..errors import UnsupportedError
from .attention import Attention, Latent

IMPLEMENTATION = "kvcalib"
Attend = Callable[[Attention], Tensor]

_PROBED_ROWS = 64
_CHECKED_TOKENS = 96
_UNSUPPORTED_FIX = "kvcalib cannot calibrate or measure this model; `verify --static` still works."


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask tensor, which would take 17 GB at 131,072 tokens."""

    window: int | None = None
    chunk: int | None = None


@contextmanager
def intercepted(
    module: Any, layer: int, lengths: tuple[int, ...], attend: Attend, check: bool
) -> Iterator[None]:
    """Within the block, this attention module must call `attend` exactly once.

    With `check`, our reading of the call is first held against the model's own eager attention.
    """
    latents: list[Tensor] = []
    calls = 0

    def hook(q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        nonlocal calls
        calls += 1
        variant = _variant(module, q, mask, options)
        heads_last = (x.transpose(1, 2) for x in (q, k, v))
        latent = Latent(latents[0], module.kv_b_proj.weight) if latents else None
        attention = Attention(layer, lengths, *heads_last, variant=variant, latent=latent)
        if check:
            _check_against_eager(module, attention, options)
        return attend(attention)

    # Multi-head latent attention caches the input of this projection, not its output.
    tap = getattr(module, "kv_b_proj", nn.Identity()).register_forward_pre_hook(
        lambda _, inputs: latents.append(inputs[0]), prepend=True
    )
    module.kvcalib_hook = hook
    try:
        yield
    finally:
        del module.kvcalib_hook
        tap.remove()
    if calls != 1:
        raise _refusal(module, f"calls transformers' attention interface {calls} times, not once")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    hook = getattr(module, "kvcalib_hook", None)
    if hook is None:
        raise _refusal(module, "attends, but the checkpoint's names show no cache for it")
    return hook(q, k, v, attention_mask, options), None


def _mask(
    q_length: int,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Mask | None:
    """Name the pattern that the model's mask function draws; None if it is none of ours."""
    rows = torch.linspace(0, q_length - 1, _PROBED_ROWS, device=device).round().long()[:, None]
    keys = torch.arange(q_length, device=device)[None, :]
    zero = torch.zeros(1, 1, dtype=torch.long, device=device)
    visible = mask_function(zero, zero, rows, keys)
    for mask in (Mask(), Mask(window=local_size), Mask(chunk=local_size)):
        first = Variant(1.0, mask.window, mask.chunk).first_visible(rows)
        if (visible == ((keys <= rows) & (keys >= first))).all():
            return mask
    return None


def _variant(module: nn.Module, q: Tensor, mask: object, options: dict[str, Any]) -> Variant:
    if not isinstance(mask, Mask):
        raise _refusal(module, "has a mask that is not causal, sliding or chunked")
    scaling, softcap, sinks = (options.get(key) for key in ("scaling", "softcap", "s_aux"))
    return Variant.of(q, scaling, mask.window, mask.chunk, softcap, sinks)


def _check_against_eager(module: nn.Module, attention: Attention, options: dict[str, Any]) -> None:
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise _refusal(module, "has no eager_attention_forward to check against")
    sample = attention.opening(_CHECKED_TOKENS)
    at = torch.arange(sample.lengths[0], device=sample.q.device)
    hidden = (at > at[:, None]) | (at < sample.variant.first_visible(at)[:, None])
    mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -torch.inf)
    heads_first = (x.transpose(1, 2) for x in (sample.q, sample.k, sample.v))
    expected = eager(module, *heads_first, mask[None, None], **options)[0]
    error = (replace(sample, latent=None).exact() - expected).norm() / expected.norm()
    if error > 1e-3:
        raise _refusal(module, f"differs by {error:.1%} from the attention that kvcalib computes")
    # The model expanded K and V in its own precision, and perhaps from rounded activations.
    if sample.latent and (sample.exact() - expected).norm() > 0.25 * expected.norm():
        raise _refusal(module, "does not expand its latent cache as DeepSeek's attention does")


def _refusal(module: nn.Module, fault: str) -> UnsupportedError:
    return UnsupportedError(f"{type(module).__name__} {fault}.", _UNSUPPORTED_FIX)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
