"""Measurements of one layer, by KV head. Their yardstick is exact attention on plain tensors.

It shares nothing with the path under test but the rounding rule, so a path that misreads its
cache cannot agree with it.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kvcalib.attention import fp8
from kvcalib.attention.exact import exact_attention, group
from kvcalib.cache_format import QUERY_FORMAT
from kvcalib.runtime.attention import Attention, Cached
from kvcalib.scales import KINDS, Kind

from .cache import QuantisedCache, decode_stride

QUERIES_PER_ROW = 64
_TOKENS_AT_ONCE = 16384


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
    """One batch in one layer, and a cache. `weight` is the output projection's, if it is known."""

    attention: Attention
    cache: QuantisedCache
    weight: Tensor | None

    def rounding(self) -> Change:
        """What rounding costs."""
        return self._from_exact(self._rounded)

    def path(self, attended: Tensor) -> Change:
        """How far the attention path's output is from what its rounded inputs should give."""

        def expanded(some: Attention) -> Tensor:
            return replace(self, attention=some.expanding(self._rounded.k))._exact

        if self.cache.phase == "prefill" and self.cache.expands(self.attention):
            expected = self.attention.by_groups(expanded)
        else:
            expected = self.attention.expanded(self._attend(self._rounded))
        return self._change(torch.cat(self._sampled_rows(attended)) - expected, expected)

    def ranges(self) -> Ranges:
        return Ranges(*map(torch.stack, zip(*map(self._range, KINDS), strict=True)))

    def largest_score(self) -> Tensor:
        """Between the sampled tokens, in the units of the softmax."""
        keys = self._sampled_rows(self._sampled.k)
        rows = zip(self._sampled.q.split([len(k) for k in keys]), keys, strict=True)
        scores = (group(q.float(), k.shape[1]) @ k.float().permute(1, 2, 0) for q, k in rows)
        largest = torch.stack([row.abs().max() for row in scores]).max()
        return largest * self.attention.variant.softmax_scale

    def _range(self, kind: Kind) -> tuple[Tensor, ...]:
        held = QUERY_FORMAT if kind == "q" else self.cache.format_in(self.attention.layer)
        sampled, rounded = getattr(self._sampled, kind), getattr(self._rounded, kind)

        def fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            size = x.abs() / fp8.by_head(self.cache.scales(self.attention)[kind], x.shape[1])
            present = size != 0
            return present, size > held.clips_above, present & (size <= held.smallest / 2)

        def count(masks: tuple[Tensor, ...]) -> Tensor:
            # A sum first copies its input to its own dtype.
            by_head = (mask.sum(2, dtype=torch.int16).sum(0) for mask in masks)
            return torch.stack(list(map(self._by_head, by_head)))

        _, clipped, flushed = masks = fit(sampled)
        if kind == "q":
            groups = (some.cached.q for some in self.attention.in_groups())
            pieces = (piece for q in groups for piece in q.split(_TOKENS_AT_ONCE))
            counts = torch.stack([count(fit(piece)) for piece in pieces]).sum(0)
        else:
            counts = count(masks)
        spoiled = replace(self._sampled, **{kind: torch.where(clipped | flushed, rounded, sampled)})
        return *counts, self._from_exact(spoiled).effect

    @cached_property
    def _rounded(self) -> Cached:
        return self.cache.rounded(self.attention, self._sampled)

    def _from_exact(self, inputs: Cached) -> Change:
        return self._change(
            self._attend(inputs) - self._exact, self._exact, self.attention.expanded
        )

    def _change(
        self, lost: Tensor, whole: Tensor, expanded: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Change:
        error, size = (self._by_head(x.square().sum((0, 2))) for x in (lost, whole))
        lost, whole = (expanded(x).flatten(1) for x in (lost, whole))
        if self.weight is None or self.weight.shape[1] != whole.shape[1]:
            return Change(error, size, error, size.sum())
        # Sums of squares need few digits, and a GPU multiplies bfloat16 ten times as fast.
        coarse = torch.bfloat16 if whole.is_cuda else torch.float32
        lost, whole, weight = (x.to(coarse) for x in (lost, whole, self.weight))
        lost, columns = (x.unflatten(1, (len(error), -1)).transpose(0, 1) for x in (lost, weight))
        effect = vector_norm(lost @ columns.mT, dim=2, dtype=torch.float32).square().sum(1)
        output = vector_norm(whole @ weight.T, dim=1, dtype=torch.float32).square().sum()
        return Change(error, size, effect.double(), output.double())

    def _by_head(self, figures: Tensor) -> Tensor:
        """Query heads count towards the KV head that they read."""
        return figures.double().view(self.attention.entries[0].shape[1], -1).sum(1)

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
        rows = zip(self.attention.q, self._queries, strict=True)
        q = torch.cat([row[some] for row, some in rows])
        return Cached(self.attention.absorbed(q), *self.attention.entries)

    @cached_property
    def _queries(self) -> list[slice]:
        """Each row's sampled queries: spread out, ending at its last, and all decode steps."""
        samples = []
        for length in self.attention.lengths:
            decoded = range(length - 1, -1, -decode_stride(length))
            sampled = decoded[:: -(-len(decoded) // QUERIES_PER_ROW)]
            samples.append(slice(sampled[-1], length, -sampled.step))
        return samples
