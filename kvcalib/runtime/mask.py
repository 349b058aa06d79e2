"""Name the pattern of a model's attention mask, so that the mask itself need not be built."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask

from kvcalib.attention.call import Variant
from kvcalib.errors import UnsupportedError
from kvcalib.findings import Remedy, kvcalib_command

STATIC_ONLY = Remedy(
    "observe",
    before="kvcalib cannot run this model itself.",
    after=f"{kvcalib_command('verify', '--static')} works too.",
)

_PROBED_ROWS = 64
_INDEXER_KEYS = ("indexer_n_heads", "index_n_heads")


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask tensor, which would take 17 GB at 131,072 tokens.

    A model that computes with it has a pattern or a bias that this cannot describe.
    """

    window: int | None = None
    chunk: int | None = None
    # A wrapper may hand its mask to the decoder, which looks at these and then asks for one again.
    shape: tuple[int, ...] = field(default=(), compare=False)
    ndim = 4

    def __getitem__(self, index: object) -> "Mask":
        whole = (Ellipsis, slice(None), slice(0, None))
        parts = index if isinstance(index, tuple) else (index,)
        return self if all(not isinstance(p, Tensor) and p in whole for p in parts) else _refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse()


def describe_mask(
    q_length: int,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    local_size: int | None = None,
    attention_mask: Tensor | Mask | None = None,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    batch_size: int = 1,
    config: Any = None,
    **_: Any,
) -> Mask | Tensor | None:
    """The pattern that the model's mask function draws; None if it is none of ours.

    An indexer that insists on a tensor gets one. It adds its choice of keys to that mask, and
    attention takes the sum as a bias. Falcon insists too, though only ALiBi would use it.
    """
    if isinstance(attention_mask, Mask):
        return attention_mask
    if attention_mask is not None and not attention_mask.all():
        return None
    has_indexer = any(hasattr(config, key) for key in _INDEXER_KEYS)
    if has_indexer and mask_function is causal_mask_function and not allow_is_causal_skip:
        causal: Tensor = eager_mask(1, q_length, q_length, dtype=dtype, device=device)
        return causal.expand(batch_size, -1, -1, -1)
    rows = torch.linspace(0, q_length - 1, _PROBED_ROWS, device=device).round().long()[:, None]
    keys = torch.arange(q_length, device=device)[None, :]
    zero = torch.zeros(1, 1, dtype=torch.long, device=device)
    visible = mask_function(zero, zero, rows, keys)
    local_size = local_size or None  # Qwen2-MoE makes a mask of window 0 that no layer uses
    for mask in (Mask(), Mask(window=local_size), Mask(chunk=local_size)):
        first = Variant(1.0, mask.window, mask.chunk).first_visible(rows)
        if (visible == ((keys <= rows) & (keys >= first))).all():
            return replace(mask, shape=(1, 1, q_length, q_length))
    return None


def _refuse() -> NoReturn:
    raise UnsupportedError(
        "The model computes with its attention mask, as ALiBi does.", STATIC_ONLY
    )
