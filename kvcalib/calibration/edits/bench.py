"""The loaded layer, with the rows on which edits are found and tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import exact_attention
from kvcalib.calibration import sampling
from kvcalib.calibration.sensitivity import Sensitivity
from kvcalib.runtime.attention import Attention, Cached, output_weight
from kvcalib.runtime.batches import Batch
from kvcalib.runtime.forward import Layer

from .maps import LayerEdit
from .rounding import Rounding
from .store import Store

# An edit has far more choices to make than the search for scales, so it samples more queries.
_QUERIES_PER_ROW = 3 * sampling.QUERIES_PER_ROW


@dataclass(frozen=True)
class Bench:
    layer: Layer
    seed: int
    store: Store
    rounding: Rounding

    def parameter(self, name: str, edit: LayerEdit) -> Tensor:
        """In float32, with the edit in it."""
        return edit.apply(name, self.layer.attention_module.get_parameter(name).float())

    def attention(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Attention]:
        """What the layer's attention is given, once the edit is folded in, unrounded."""
        with edit.folded(self.layer.attention_module):
            return [self.layer.at(batch).attention() for batch in batches]

    def rows(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Cached]:
        return [row for seen in self.attention(batches, edit) for row in sampling.rows_of(seen)]

    def samples(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Sensitivity]:
        seen = self.attention(batches, edit)
        module = self.layer.attention_module
        directions = sampling.output_directions(module, seen[0], _QUERIES_PER_ROW, self.seed)
        return [sample for each in seen for sample in sampling.sensitivities(each, directions)]

    def errors(self, batches: Sequence[Batch], edits: Sequence[LayerEdit]) -> Tensor:
        """How far the layer's output is from the source's, with each edit as it is stored.

        The cache is rounded. It runs the real module on real positions, so it also catches an
        edit that was found under a wrong idea of the layer.
        """
        edits = [self.store.rounded(edit, self.layer.attention_module) for edit in edits]
        by_row = []
        for batch in batches:
            (source,) = self.attention([batch], LayerEdit())
            edited = [self.attention([batch], e)[0] if e.maps else source for e in edits]
            for stock, *others in zip(*map(sampling.rows_of, (source, *edited)), strict=True):
                by_row.append(self._row_errors(stock, others, source.variant))
        return torch.stack(by_row).sum(0).cpu()

    def _row_errors(self, stock: Cached, edited: Sequence[Cached], variant: Variant) -> Tensor:
        at = torch.arange(len(stock.q) - 1, -1, -max(1, len(stock.q) // _QUERIES_PER_ROW))
        truth = exact_attention(stock.q[at], stock.k, stock.v, at, variant)
        errors = []
        for ours in edited:
            read = self.rounding.applied(replace(ours, q=ours.q[at]))
            change = exact_attention(read.q, read.k, read.v, at, variant) - truth
            errors.append(self.projected(change).square().sum())
        return torch.stack(errors)

    def projected(self, attended: Tensor) -> Tensor:
        """[queries, heads, dim] through the output projection."""
        return attended.flatten(1) if self.weight is None else attended.flatten(1) @ self.weight.T

    @cached_property
    def weight(self) -> Tensor | None:
        weight = output_weight(self.layer.attention_module)
        return None if weight is None else weight.float()
