"""Take over a model's attention through transformers' attention and mask interfaces."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import exact_attention
from kvcalib.checkpoint.names import LATENT_UP
from kvcalib.errors import UnsupportedError

from .attention import Attention, Latent
from .mask import STATIC_ONLY, Mask, describe_mask

IMPLEMENTATION = "kvcalib"
Attend = Callable[[Attention], Tensor]

_CHECKED_KEYS = 1024
_CHECKED_QUERIES = 64
_TOLERANCE = 1e-3
_BIAS = "position_bias"
_NOT_CAUSAL = "has a mask that is not causal"


def check_interceptable(module: Any, has_latent: bool) -> None:
    """What can be known of an attention module before any weight is read."""
    names = _names_around(module)
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        raise _refusal(module, "does not use transformers' attention interface")
    if "eager_attention_forward" not in names:
        raise _refusal(module, "has no eager_attention_forward to check against")
    if has_latent and not hasattr(module, LATENT_UP):
        raise _refusal(module, f"caches a latent, but has no {LATENT_UP} to observe it at")


@contextmanager
def intercepted(
    module: Any, layer: int, lengths: tuple[int, ...], attend: Attend, check: bool
) -> Iterator[None]:
    """Within the block, this attention module must call `attend` exactly once.

    With `check`, our reading of the call is first held against the model's own eager attention.
    Nothing else here waits for the GPU.
    """
    latents: list[Tensor] = []
    up: Any = getattr(module, LATENT_UP, nn.Identity())
    calls = 0

    def hook(q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        nonlocal calls
        calls += 1
        if not q.shape[2] == k.shape[2] == max(lengths):
            raise _refusal(module, "does not have one query and one key for each token")
        variant, bias = _variant(module, q, mask, options), _bias(q, mask, options)
        if hasattr(module, LATENT_UP) and not latents:
            raise _refusal(module, f"does not expand its latent cache through {LATENT_UP}")
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        latent = Latent(latents[0], up.weight) if latents else None
        attention = Attention(layer, lengths, q, k, v, variant, latent, bias)
        if check:
            _check_causal(module, mask)
            _check_against_eager(module, attention, mask, options)
            _check_expansion(module, attention)
        return attend(attention)

    # Multi-head latent attention caches the input of this projection, not its output.
    tap = up.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]), prepend=True)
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


def _variant(module: nn.Module, q: Tensor, mask: object, options: dict[str, Any]) -> Variant:
    if isinstance(mask, Tensor) and mask.is_floating_point() and mask.ndim == 4:
        mask = Mask()  # its own pattern is in the bias
    if not isinstance(mask, Mask):
        raise _refusal(module, _NOT_CAUSAL)
    for name, value in options.items():
        if (
            name != _BIAS
            and isinstance(value, Tensor)
            and value.is_floating_point()
            and value.ndim > 2
        ):
            raise _refusal(module, f"changes its scores with {name}, which kvcalib cannot apply")
    scaling, softcap, sinks = (options.get(key) for key in ("scaling", "softcap", "s_aux"))
    return Variant.of(q, scaling, mask.window, mask.chunk, softcap, sinks)


def _bias(q: Tensor, mask: object, options: dict[str, Any]) -> Tensor | None:
    terms = [x for x in (mask, options.get(_BIAS)) if isinstance(x, Tensor)]
    return reduce(add, terms).expand(len(q), -1, -1, -1) if terms else None


def _check_causal(module: nn.Module, mask: object) -> None:
    if isinstance(mask, Tensor):
        opening = mask[0, :, :_CHECKED_KEYS, :_CHECKED_KEYS]
        if (opening > torch.finfo(mask.dtype).min / 2).triu(1).any():
            raise _refusal(module, _NOT_CAUSAL)


def _check_against_eager(
    module: nn.Module, attention: Attention, own_mask: object, options: dict[str, Any]
) -> None:
    """In float32, for queries spread over the opening of the first row."""
    length, variant = min(_CHECKED_KEYS, attention.lengths[0]), attention.variants[0]
    positions = torch.linspace(0, length - 1, min(_CHECKED_QUERIES, length)).round().long()
    q, k, v = (x[0, :length].float() for x in (attention.q, attention.k, attention.v))
    at, keys = positions.to(q.device)[:, None], torch.arange(length, device=q.device)
    q = q[at[:, 0]]
    hidden = (keys > at) | (keys < variant.first_visible(at))
    mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -torch.inf)
    if isinstance(own_mask, Tensor):
        mask = own_mask[0, :, at[:, 0], :length].float()
    if isinstance(bias := options.get(_BIAS), Tensor):
        options = options | {_BIAS: bias[:1, :, at[:, 0], :length].float()}
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    eager = _names_around(module)["eager_attention_forward"]
    expected = eager(module, *heads_first, mask.reshape(1, -1, *hidden.shape), **options)[0][0]
    error = _relative_error(exact_attention(q, k, v, positions, variant), expected)
    if not error <= _TOLERANCE:
        raise _refusal(module, f"differs by {error:.1%} from the attention that kvcalib computes")


def _check_expansion(module: Any, attention: Attention) -> None:
    """An engine rebuilds K and V from the latent by one product, and one key serves all heads."""
    if attention.latent is None:
        return
    k, v, up = attention.k, attention.v, getattr(module, LATENT_UP)
    expanded = up(attention.latent.values).view(*k.shape[:3], -1)
    plain = expanded.shape[3] - v.shape[3]
    pairs = (
        (expanded[..., :plain], k[..., :plain]),
        (expanded[..., plain:], v),
        (k[:, :, :1, plain:], k[..., plain:]),
    )
    errors = (_relative_error(*(x[0, :_CHECKED_KEYS].float() for x in pair)) for pair in pairs)
    if up.bias is not None or not all(error <= _TOLERANCE for error in errors):
        raise _refusal(module, "does not expand its latent cache as DeepSeek's attention does")


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Zero if neither is finite: that fault is the weights', and is reported with its layer."""
    if not ours.isfinite().all() and not theirs.isfinite().all():
        return 0.0
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def _names_around(module: nn.Module) -> dict[str, Any]:
    """The globals of the file that defines the module's forward, which may be inherited."""
    return dict(inspect.unwrap(type(module).forward).__globals__)


def _refusal(module: nn.Module, fault: str) -> UnsupportedError:
    return UnsupportedError(f"{type(module).__name__} {fault}.", STATIC_ONLY)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
