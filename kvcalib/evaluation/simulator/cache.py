"""Attention as an engine does it: write K and V to a paged fp8 cache, then read them from there.

The other formats have no kernel here: their K and V are rounded, and then attended to as they are.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, count
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from kvcalib import attention as kernels
from kvcalib.attention import fp8, reference
from kvcalib.attention.call import Call, Variant
from kvcalib.attention.limits import WIDEST_IN_PREFILL, takes_heads
from kvcalib.attention.rounding import rounded, to_e4m3
from kvcalib.cache_format import E4M3, FORMATS, CacheDtype, CacheFormat
from kvcalib.errors import DeviceError
from kvcalib.prediction import Prediction
from kvcalib.runtime.attention import Attention, Cached, real_tokens
from kvcalib.runtime.compute import is_out_of_memory
from kvcalib.scales import KINDS, Kind, LayerScales

Phase = Literal["prefill", "decode"]
Length = TypeVar("Length", int, Tensor)

PAGE = 64  # vLLM's default block size
MOST_DECODE_STEPS = 4096  # in one row; each step reads the row's whole cache


@dataclass(frozen=True)
class QuantisedCache:
    """One way of running the model. Engines that agree on all of this share one stream.

    A layer that is not in `layers` keeps its cache in 16 bits, and one in `fp8_layers` in e4m3.
    `model` tells apart the streams of two models that would otherwise be equal.
    """

    dtype: CacheDtype
    layers: tuple[LayerScales, ...]
    phase: Phase
    fp8_query: bool
    model: str = "checkpoint"
    fp8_layers: tuple[int, ...] = ()
    int4_clips: bool = False

    @staticmethod
    def of(prediction: Prediction, phase: Phase) -> "QuantisedCache":
        fp8_query = {
            "prefill": prediction.fp8_query_in_prefill,
            "decode": prediction.fp8_query_in_decode,
        }
        dtype = prediction.kv_cache_dtype
        phase = phase if dtype.is_fp8 else "prefill"  # without a kernel, they are one computation
        cache = QuantisedCache(dtype, prediction.layers, phase, fp8_query[phase])
        cache = replace(cache, fp8_layers=prediction.fp8_layers, int4_clips=prediction.int4_clips)
        return cache.unscaled() if dtype.scales_itself else cache

    def format_in(self, layer: int) -> CacheFormat:
        held = replace(FORMATS[self._dtype_in(layer)], spans_zero=not self.int4_clips)
        return replace(held, largest=E4M3.largest) if self._widens_to_fp8(layer) else held

    def _dtype_in(self, layer: int) -> CacheDtype:
        return CacheDtype.FP8_E4M3 if layer in self.fp8_layers else self.dtype

    def _widens_to_fp8(self, layer: int) -> bool:
        """The kernel that reads NVFP4 with an fp8 Q has only e4m3's range, and answers in e4m3."""
        return self._dtype_in(layer) is CacheDtype.NVFP4 and self.fp8_query

    @cached_property
    def in_prefill(self) -> "QuantisedCache":
        return replace(self, phase="prefill")

    def unscaled(self) -> "QuantisedCache":
        return replace(self, layers=tuple(LayerScales(layer.layer) for layer in self.layers))

    def scales(self, attention: Attention) -> dict[Kind, Tensor]:
        own = self._by_layer[attention.layer]
        scales = {kind: _on_device(own.of(kind), attention.q.device) for kind in KINDS}
        return scales | {"v": scales["k"]} if attention.latent else scales

    def rounded(self, attention: Attention, part: Cached | None = None) -> Cached:
        """Q, K and V, or a `part` of them, as the engine's kernel reads them."""
        cached, scales = part or attention.cached, self.scales(attention)
        held = self.format_in(attention.layer)
        k, v = rounded(cached.k, held, scales["k"]), rounded(cached.v, held, scales["v"])
        if not self.fp8_query:
            return Cached(cached.q, k, v)
        return Cached(fp8.dequantise(fp8.quantise_query(cached.q, scales["q"]), scales["q"]), k, v)

    def expands(self, attention: Attention) -> bool:
        """Whether prefill rebuilds K and V from MLA's cached latent, as vLLM does for a 16-bit Q.

        That takes under a third of the products of attending to the latent itself.
        """
        is_usual = self._dtype_in(attention.layer).is_fp8 and not needs_reference(attention)
        return is_usual and attention.latent is not None and not self.fp8_query

    def covers(self, layer: int) -> bool:
        return layer in self._by_layer

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A stream is looked up in every layer, and hashing it visits them all."""
        return hash((self.layers, self.phase == "decode", self.fp8_query))

    @cached_property
    def _by_layer(self) -> dict[int, LayerScales]:
        return {scales.layer: scales for scales in self.layers}

    def run(self, attention: Attention) -> Tensor:
        """What the model gets back from this layer's attention."""
        if not self.covers(attention.layer):
            return attention.unquantised()
        return attention.padded(self.attend(attention))

    def attend(self, attention: Attention, prefilled: Tensor | None = None) -> Tensor:
        """Each head's output, [real tokens, heads, dim]. In decode, each token is one query.

        Of a long row only some are. They are written into `prefilled`, or into a new prefill.
        """
        if not self._dtype_in(attention.layer).is_fp8:
            attended = _without_kernel(self.rounded(attention), attention)
            attended = to_e4m3(attended) if self._widens_to_fp8(attention.layer) else attended
            return attention.expanded(attended)
        try:
            return self._attend(attention, prefilled)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise DeviceError(
                f"fp8 attention failed in layer {attention.layer}: {type(error).__name__}: {error}",
                "kvcalib never falls back by itself; --device cpu runs the reference.",
            ) from error

    def _attend(self, attention: Attention, prefilled: Tensor | None) -> Tensor:
        (k, values), scales = attention.entries, self.scales(attention)
        strides = tuple(map(decode_stride, attention.lengths))
        pages = _pages(attention.lengths, strides, k.device)
        k, v = k.contiguous(), None if attention.latent else values.contiguous()
        # Unwritten slots hold NaN, so that reading one cannot go unnoticed.
        shape = (
            pages.table.numel(),
            k.shape[1],
            PAGE,
            k.shape[2] + (0 if v is None else v.shape[2]),
        )
        dtype = fp8.FP8_DTYPES[self._dtype_in(attention.layer)]
        cache = k.new_full(shape, 0x7F, dtype=torch.uint8).view(dtype)
        kernels.write_cache(k, v, cache, pages.slots, k_scale=scales["k"], v_scale=scales["v"])
        q_dtype = torch.bfloat16 if not self.fp8_query and k.dtype == torch.float32 else k.dtype
        longest, q_scale = max(attention.lengths), scales["q"] if self.fp8_query else None
        widths = (values.shape[2], None) if attention.latent else (None, values.shape[2])

        def call(q: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, most: int) -> Tensor:
            own = attention.variant
            return kernels.paged_attention(
                q.to(q_dtype).contiguous(), cache, table, starts, lengths,
                max_query_len=most, max_seq_len=longest,
                q_scale=q_scale, k_scale=scales["k"], v_scale=scales["v"],
                softmax_scale=own.softmax_scale, window=own.window, chunk=own.chunk,
                softcap=own.softcap, sinks=own.sinks, latent_dim=widths[0], v_head_dim=widths[1],
            ).to(k.dtype)  # fmt: skip

        def alone(row: int, q: Tensor, variant: Variant) -> Tensor:
            starts, lengths = pages.starts[row : row + 2], pages.lengths[row : row + 1]
            one = Call(
                q.contiguous(), cache, pages.table[row : row + 1], starts - starts[0], lengths,
                longest, longest, q_scale, scales["k"], scales["v"], variant, *widths,
            )  # fmt: skip
            return reference.attend(one)

        def prefill(some: Attention) -> Tensor:
            if not self.expands(attention):
                q = some.cached.q
                return some.expanded(call(q, pages.table, pages.starts, pages.lengths, longest))
            stored = cache.view(torch.uint8)[pages.slots // PAGE, :, pages.slots % PAGE]
            read = fp8.dequantise(stored.view(dtype), scales["k"])
            return real_tokens(some.expanding(read).unquantised(), attention.lengths)

        def decode(table: Tensor, q: Tensor, lengths: Tensor) -> Tensor:
            one_each = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
            return call(q, table.expand(len(q), -1), one_each, lengths, 1)

        if needs_reference(attention):  # whose prefill and decode are one computation
            queries = attention.cached.q.to(q_dtype).split(attention.lengths)
            rows = zip(count(), queries, attention.variants)
            return attention.expanded(torch.cat([alone(*row) for row in rows]).to(k.dtype))
        if self.phase == "prefill":
            return attention.by_groups(prefill)
        steps, counts = pages.decode_steps, pages.step_counts
        q = attention.absorbed(real_tokens(attention.q, attention.lengths)[steps])
        ends = (pages.positions[steps] + 1).split(counts)
        decoded = attention.expanded(
            torch.cat(list(map(decode, pages.table, q.split(counts), ends)))
        )
        if len(steps) == len(k):
            return decoded
        prefilled = attention.by_groups(prefill) if prefilled is None else prefilled
        return prefilled.index_copy_(0, steps, decoded)


def _without_kernel(inputs: Cached, attention: Attention) -> Tensor:
    """Attention to rounded K and V, which are float32."""
    is_plain = attention.latent is None and attention.bias is None
    is_16_bit = inputs.q.is_cuda and inputs.q.dtype.itemsize == 2
    if is_plain and is_16_bit and 2 * inputs.k.shape[2] <= WIDEST_IN_PREFILL:
        return _in_two_terms(inputs, attention)
    return attention.exactly(inputs)


def _in_two_terms(inputs: Cached, attention: Attention) -> Tensor:
    """With 16-bit products, which lose nothing more of K and V: a head is made twice as wide, to
    hold them rounded to 16 bits, and then what that rounding lost."""

    def terms(x: Tensor) -> Tensor:
        rounded = x.to(inputs.q.dtype)
        return attention.padded(torch.cat([rounded, (x - rounded).to(rounded.dtype)], -1))

    q = torch.cat([attention.q, attention.q], -1)
    out = replace(attention, q=q, k=terms(inputs.k), v=terms(inputs.v)).unquantised()
    return torch.add(*real_tokens(out, attention.lengths).chunk(2, -1))


def needs_reference(attention: Attention) -> bool:
    """Whether the fused kernels lack something that this layer has."""
    k, v = attention.entries
    return attention.bias is not None or not takes_heads(k.shape[2], v.shape[2])


@dataclass(frozen=True)
class PhaseCaches:
    """The streams that one engine's figures come from."""

    prefill: QuantisedCache
    decode: QuantisedCache
    unscaled: QuantisedCache

    @staticmethod
    def of(prediction: Prediction, unscaled_model: str = "checkpoint") -> "PhaseCaches":
        prefill, decode = (
            QuantisedCache.of(prediction, "prefill"),
            QuantisedCache.of(prediction, "decode"),
        )
        return PhaseCaches(prefill, decode, replace(prefill.unscaled(), model=unscaled_model))

    @property
    def phases(self) -> tuple[QuantisedCache, QuantisedCache]:
        return self.prefill, self.decode

    @property
    def coarsest(self) -> QuantisedCache:
        """The phase that rounds the most: the one whose Q is fp8, if only one is."""
        return self.decode if self.decode.fp8_query > self.prefill.fp8_query else self.prefill


def decode_stride(row_length: Length) -> Length:
    """Every token of a short row is a decode step; of a long one, evenly spaced tokens."""
    return (row_length + MOST_DECODE_STEPS - 1) // MOST_DECODE_STEPS


def is_decoded(positions: Tensor, row_lengths: Tensor, strides: Tensor) -> Tensor:
    return (row_lengths - 1 - positions) % strides == 0


@dataclass(frozen=True)
class _Pages:
    """A batch's shuffled pages. `rows`, `positions` and `slots` have one entry for each token."""

    table: Tensor
    starts: Tensor
    lengths: Tensor
    rows: Tensor
    positions: Tensor
    slots: Tensor
    decode_steps: Tensor
    step_counts: list[int]


@lru_cache(maxsize=256)
def _pages(row_lengths: tuple[int, ...], strides: tuple[int, ...], device: torch.device) -> _Pages:
    lengths, starts = torch.tensor(row_lengths), torch.tensor([0, *accumulate(row_lengths)])
    pages = len(lengths) * -(-max(row_lengths) // PAGE)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(len(lengths), -1)
    rows = torch.repeat_interleave(lengths)
    positions = torch.arange(len(rows)) - starts[rows]
    slots = table[rows, positions // PAGE] * PAGE + positions % PAGE
    steps = is_decoded(positions, lengths[rows], torch.tensor(strides)[rows]).nonzero().flatten()
    parts = (table, starts, lengths, rows, positions, slots)
    moved: list[Any] = [x.to(device, torch.int32) for x in parts]
    moved += [steps.to(device), rows[steps].bincount().tolist()]
    return _Pages(*moved)


@lru_cache(maxsize=64)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
