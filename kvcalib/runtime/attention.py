"""One layer's attention call on one batch, as the model sees it and as an engine caches it.

Tensors are [rows, tokens, heads, dim]. Rows are padded on the right, where causal attention keeps
the padding from every real token.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvcalib.attention import kernel_for
from kvcalib.attention.call import Variant
from kvcalib.attention.exact import exact_attention
from kvcalib.attention.limits import WIDEST_IN_PREFILL
from kvcalib.checkpoint import names

_WIDEST_FLASH_HEAD = 256
USUAL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN's is the fastest, but builds a plan for each new shape, which only a long row repays.
# Rows that were cut to a round length share their plan.
_PLANNED_BACKENDS = [SDPBackend.CUDNN_ATTENTION, *USUAL_BACKENDS]
_LONG_ROW, _ROUND_LENGTH = 16384, 1024
_HEAD_TOKENS = 1 << 21  # at once, under MLA: all of DeepSeek's Q takes 19 GB at 131,072 tokens


@dataclass(frozen=True)
class Latent:
    """MLA's normalised latent, and the weight that expands it to each head's K and V."""

    values: Tensor
    up_projection: Tensor


@dataclass(frozen=True)
class Cached:
    """The real tokens' Q, K and V, [tokens, heads, dim], as an engine quantises them.

    For MLA, K is the latent followed by the positional key, V is a view of that latent, and Q has
    absorbed K's up-projection.
    """

    q: Tensor
    k: Tensor
    v: Tensor

    def rows(self, lengths: tuple[int, ...]) -> list["Cached"]:
        parts = (x.split(lengths) for x in (self.q, self.k, self.v))
        return [Cached(*row) for row in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Attention:
    """Q and K are taken after norm and RoPE, and Q before the softmax scale.

    `bias`, [rows, heads or 1, queries, keys], is what the model adds to its scores, such as an
    indexer's choice of keys.
    """

    layer: int
    lengths: tuple[int, ...]
    q: Tensor
    k: Tensor
    v: Tensor
    variant: Variant
    latent: Latent | None = None
    bias: Tensor | None = None

    @property
    def variants(self) -> list[Variant]:
        """Each row's."""
        if self.bias is None:
            return [self.variant] * len(self.lengths)
        return [replace(self.variant, bias=bias) for bias in self.bias]

    @property
    def rows(self) -> list[Cached]:
        return self.cached.rows(self.lengths)

    @cached_property
    def cached(self) -> Cached:
        return Cached(self.absorbed(real_tokens(self.q, self.lengths)), *self.entries)

    @cached_property
    def entries(self) -> tuple[Tensor, Tensor]:
        """The K and V of `cached`."""
        if self.latent is None:
            return real_tokens(self.k, self.lengths), real_tokens(self.v, self.lengths)
        _, plain, rank = self._up_projections[0].shape
        latent = self.latent.values.reshape(*self.k.shape[:2], 1, rank)
        k = real_tokens(torch.cat([latent, self.k[:, :, :1, plain:]], -1), self.lengths)
        return k, k[..., :rank]

    def absorbed(self, q: Tensor) -> Tensor:
        """Some tokens' queries, [tokens, heads, dim], as `cached` has them."""
        if self.latent is None:
            return q
        to_key, _ = self._up_projections
        _, plain, rank = to_key.shape
        out = q.new_empty(*q.shape[:2], rank + q.shape[2] - plain)
        out[..., :rank].transpose(0, 1).baddbmm_(q[..., :plain].transpose(0, 1), to_key, beta=0)
        out[..., rank:] = q[..., plain:]
        return out

    def in_groups(self) -> Iterator["Attention"]:
        """A long row's MLA a few heads at a time, to bound its memory. Anything else whole."""
        rows, tokens, heads, _ = self.q.shape
        step = 1 << max(_HEAD_TOKENS // (rows * tokens), 1).bit_length() - 1
        has_own_terms = self.bias is not None or self.variant.sinks is not None
        if self.latent is None or has_own_terms or heads <= step:
            yield self
            return
        up = self.latent.up_projection.unflatten(0, (heads, -1)).split(step)
        for q, k, v, own in zip(
            *(x.split(step, 2) for x in (self.q, self.k, self.v)), up, strict=True
        ):
            yield replace(self, q=q, k=k, v=v, latent=Latent(self.latent.values, own.flatten(0, 1)))

    def by_groups(self, attend: Callable[["Attention"], Tensor]) -> Tensor:
        """Join the results, [..., heads, dim], of `in_groups`."""
        out, done = None, 0
        for some in self.in_groups():
            part = attend(some)
            if some is self:
                return part
            if out is None:
                out = part.new_empty(*part.shape[:-2], self.q.shape[2], part.shape[-1])
            out[..., done : done + part.shape[-2], :] = part
            done += part.shape[-2]
        assert out is not None
        return out

    def expanding(self, entries: Tensor) -> "Attention":
        """Plain attention, to the K and V that MLA rebuilds from these in place of its own."""
        assert self.latent is not None
        up, (heads, width) = self.latent.up_projection, self.v.shape[2:]
        entries, rank = self.padded(entries)[:, :, 0], up.shape[1]
        both = nn.functional.linear(entries[..., :rank], up).unflatten(-1, (heads, -1))
        positional = entries[:, :, None, rank:].expand(-1, -1, heads, -1)
        k = torch.cat([both[..., :-width], positional], -1)
        return replace(self, k=k, v=both[..., -width:], latent=None)

    def padded(self, x: Tensor) -> Tensor:
        """From the real tokens end to end to [rows, tokens, ...], in the model's dtype."""
        x, (rows, width) = x.to(self.q.dtype), self.q.shape[:2]
        if len(x) == rows * width:
            return x.reshape(rows, width, *x.shape[1:])
        return torch.nn.utils.rnn.pad_sequence(list(x.split(self.lengths)), batch_first=True)

    def expanded(self, attended: Tensor) -> Tensor:
        """The attention of `cached` as each head's values. Under MLA it is latents until here."""
        if self.latent is None:
            return attended
        return torch.einsum("thr,hdr->thd", attended, self._up_projections[1].to(attended.dtype))

    def unquantised(self) -> Tensor:
        """The model's own result."""
        variant = self.variant
        is_plain = (
            not (variant.window or variant.chunk or variant.softcap) and variant.sinks is None
        )
        if self.bias is None and is_plain:
            return self.by_groups(Attention._by_torch)
        if self.bias is None and self._fits_prefill_kernel:
            from kvcalib.attention.kernels import unquantised

            return unquantised.attend(self.q, self.k, self.v, variant)
        return replace(self, latent=None).exact()

    @property
    def _fits_prefill_kernel(self) -> bool:
        q = self.q
        is_fused = kernel_for(q.device) == "triton" and q.dtype.itemsize == 2
        is_alike = q.dtype == self.k.dtype == self.v.dtype
        return is_fused and is_alike and self.v.shape[3] <= q.shape[3] <= WIDEST_IN_PREFILL

    def _by_torch(self) -> Tensor:
        # A CPU's kernel takes twice as long in 16 bits.
        q, k, v = ((x.float() if x.is_cpu else x).transpose(1, 2) for x in (self.q, self.k, self.v))
        # Beyond flash attention's reach, the one kernel with linear memory takes no grouped heads.
        in_reach = q.dtype != torch.float32 and v.shape[3] == q.shape[3] <= _WIDEST_FLASH_HEAD
        if q.is_cuda and not in_reach and k.shape[1] != q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scale = self.variant.softmax_scale
        repays_a_plan = q.shape[2] >= _LONG_ROW or q.shape[2] % _ROUND_LENGTH == 0
        backends = _PLANNED_BACKENDS if repays_a_plan else USUAL_BACKENDS
        with sdpa_kernel(backends, set_priority=True) if q.is_cuda else nullcontext():
            out = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
        return out.transpose(1, 2).to(self.q.dtype)

    def exact(self) -> Tensor:
        """The model's result by way of `cached`, in float32 arithmetic."""
        return self.padded(self.expanded(self.exactly(self.cached).to(self.q.dtype)))

    def exactly(self, inputs: Cached) -> Tensor:
        """The attention of `cached`, or of a rounded copy, row by row and in float32."""
        rows = zip(inputs.rows(self.lengths), self.variants, strict=True)
        return torch.cat(
            [exact_attention(x.q, x.k, x.v, torch.arange(len(x.q)), own) for x, own in rows]
        )

    @property
    def _up_projections(self) -> tuple[Tensor, Tensor]:
        """[heads, dim, rank] for K's non-positional part, and for V."""
        assert self.latent is not None
        by_head = self.latent.up_projection.unflatten(0, (self.q.shape[2], -1))
        return by_head[:, : -self.v.shape[3]], by_head[:, -self.v.shape[3] :]


def output_weight(module: nn.Module) -> Tensor | None:
    """The [hidden, heads * dim] matrix that mixes the heads; None if it has an unknown name."""
    for name in names.OUTPUT:
        projection: Any = getattr(module, name, None)
        if hasattr(projection, "weight"):
            weight: Tensor = projection.weight
            return weight if isinstance(projection, nn.Linear) else weight.T  # GPT-2's Conv1D
    return None


def real_tokens(x: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Drop the padding of [rows, tokens, ...], leaving the rows end to end."""
    if min(lengths) == x.shape[1]:
        return x.flatten(0, 1)
    return torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])
