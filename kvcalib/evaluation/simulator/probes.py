"""Measurements of one layer, by KV head. Their yardstick is exact attention on plain tensors.

It shares nothing with the path under test but the rounding rule, so a path that misreads its
cache cannot agree with it.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kvcalib.attention import fp8
from kvcalib.attention.exact import exact_attention, group
from kvcalib.cache_format import QUERY_FORMAT
from kvcalib.runtime.attention import Attention, Cached
from kvcalib.scales import KINDS, Kind

from .cache import QuantisedCache, decode_stride

QUERIES_PER_ROW = 64


@dataclass(frozen=True)
class Sums:
    """Measurements that add up over batches and ranks. Every field of a subclass is a tensor."""

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in names))

    def on_host(self) -> Self:
        return type(self)(*(getattr(self, field.name).cpu() for field in fields(self)))


@dataclass(frozen=True)
class Change(Sums):
    """Squared norms of a change in the attention output, and of that output."""

    error: Tensor  # [kv_heads]
    size: Tensor  # [kv_heads]
    effect: Tensor  # [kv_heads]: each head's error, after the output projection
    output: Tensor  # the layer's whole output, after that projection


@dataclass(frozen=True)
class Ranges(Sums):
    """How Q, K and V fit their scales. Each is [3, kv_heads]."""

    values: Tensor  # that are not zero
    clipped: Tensor
    underflowed: Tensor
    effect: Tensor  # as a Change's, if only those values are rounded


@dataclass(frozen=True)
class Probe:
    """One batch in one layer. `weight` is the output projection's, if it is known."""

    attention: Attention
    weight: Tensor | None

    def rounding(self, cache: QuantisedCache) -> Change:
        """What rounding costs."""
        return self._change(self._attend(self._rounded(cache)), self._exact)

    def path(self, cache: QuantisedCache, attended: Tensor) -> Change:
        """How far the attention path's output is from what its rounded inputs should give."""
        sampled = torch.cat(self._sampled_rows(attended))
        return self._change(sampled, self._attend(self._rounded(cache)))

    def ranges(self, cache: QuantisedCache) -> Ranges:
        rounded = self._rounded(cache)
        by_kind = (self._range(cache, kind, getattr(rounded, kind)) for kind in KINDS)
        return Ranges(*map(torch.stack, zip(*by_kind, strict=True)))

    def largest_score(self) -> Tensor:
        """Between the sampled tokens, in the units of the softmax."""
        cached = self.attention.cached
        rows = zip(self._sampled_rows(cached.q), self._sampled_rows(cached.k), strict=True)
        scores = (group(q.float(), k.shape[1]) @ k.float().permute(1, 2, 0) for q, k in rows)
        largest = torch.stack([row.abs().max() for row in scores]).max()
        return largest * self.attention.variant.softmax_scale

    def _range(self, cache: QuantisedCache, kind: Kind, rounded: Tensor) -> tuple[Tensor, ...]:
        held = QUERY_FORMAT if kind == "q" else cache.format_in(self.attention.layer)
        whole, sampled = getattr(self.attention.cached, kind), getattr(self._sampled, kind)
        scale = fp8.by_head(cache.scales(self.attention)[kind], whole.shape[1])

        def fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            size = x.abs() / scale
            present = size != 0
            return present, size > held.clips_above, present & (size <= held.smallest / 2)

        masks = fit(whole)
        # A sum first copies its input to its own dtype.
        counts = [self._by_head(mask.sum(2, dtype=torch.int16).sum(0)) for mask in masks]
        _, clipped, flushed = masks if sampled is whole else fit(sampled)
        spoiled = replace(self._sampled, **{kind: torch.where(clipped | flushed, rounded, sampled)})
        return *counts, self._change(self._attend(spoiled), self._exact).effect

    def _rounded(self, cache: QuantisedCache) -> Cached:
        return cache.rounded(self.attention, self._sampled)

    def _change(self, actual: Tensor, expected: Tensor) -> Change:
        error, size = (self._by_head(x.square().sum((0, 2))) for x in (actual - expected, expected))
        heads = len(error)
        lost, whole = (self.attention.expanded(x).flatten(1) for x in (actual - expected, expected))
        if self.weight is None or self.weight.shape[1] != whole.shape[1]:
            return Change(error, size, error, size.sum())
        # Sums of squares need few digits, and a GPU multiplies bfloat16 ten times as fast.
        coarse = torch.bfloat16 if whole.is_cuda else torch.float32
        lost, whole, weight = (x.to(coarse) for x in (lost, whole, self.weight))
        by_head = zip(lost.chunk(heads, 1), weight.chunk(heads, 1), strict=True)
        effect = torch.stack([(x @ columns.T).float().square().sum() for x, columns in by_head])
        output = (whole @ weight.T).float().square().sum()
        return Change(error, size, effect.double(), output.double())

    def _by_head(self, figures: Tensor) -> Tensor:
        """Query heads count towards the KV head that they read."""
        return figures.double().view(self.attention.cached.k.shape[1], -1).sum(1)

    def _attend(self, inputs: Cached) -> Tensor:
        """Of `_sampled`, or of something made from it."""
        lengths, variants = self.attention.lengths, self.attention.variants
        if inputs.q.is_cuda and len(set(lengths)) == 1 and self.attention.bias is None:
            return self._attend_together(inputs)
        positions = [torch.arange(n)[some] for n, some in zip(lengths, self._queries, strict=True)]
        queries = inputs.q.split([len(at) for at in positions])
        rows = (queries, inputs.k.split(lengths), inputs.v.split(lengths), positions, variants)
        return torch.cat([exact_attention(*row) for row in zip(*rows, strict=True)])

    def _attend_together(self, inputs: Cached) -> Tensor:
        """Rows of one length, as further heads of one row: apart, they would wait on launches."""
        (length, *_), some = self.attention.lengths, self._queries[0]
        rows, variant = len(self.attention.lengths), self.attention.variant
        q, k, v = (
            x.unflatten(0, (rows, -1)).transpose(0, 1).flatten(1, 2)
            for x in (inputs.q, inputs.k, inputs.v)
        )
        if variant.sinks is not None:
            variant = replace(variant, sinks=variant.sinks.repeat(rows))
        out = exact_attention(q, k, v, torch.arange(length)[some], variant)
        return out.view(len(out), rows, -1, out.shape[2]).transpose(0, 1).flatten(0, 1)

    def _sampled_rows(self, x: Tensor) -> list[Tensor]:
        rows = zip(x.split(self.attention.lengths), self._queries, strict=True)
        return [row[some] for row, some in rows]

    @cached_property
    def _exact(self) -> Tensor:
        return self._attend(self._sampled)

    @cached_property
    def _sampled(self) -> Cached:
        """The sampled queries, with every key and value."""
        cached = self.attention.cached
        return replace(cached, q=torch.cat(self._sampled_rows(cached.q)))

    @cached_property
    def _queries(self) -> list[slice]:
        """Each row's sampled queries: spread out, ending at its last, and all decode steps."""
        samples = []
        for length in self.attention.lengths:
            decoded = range(length - 1, -1, -decode_stride(length))
            sampled = decoded[:: -(-len(decoded) // QUERIES_PER_ROW)]
            samples.append(slice(sampled[-1], length, -sampled.step))
        return samples
