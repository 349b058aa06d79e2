"""The loaded layer, with the rows on which edits are found and tried."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from kvcalib.runtime.precision import in_tf32

from .maps import LayerEdit
from .replay import Replayer
from .rounding import Rounding
from .store import Store

# An edit has far more choices to make than the search for scales, so it samples more queries.
_QUERIES_PER_ROW = 3 * sampling.QUERIES_PER_ROW
_QUERIES_PER_TRIAL = 4096


@dataclass(frozen=True)
class Bench:
    layer: Layer
    seed: int
    store: Store
    rounding: Rounding
    replayer: Replayer

    def parameter(self, name: str, edit: LayerEdit) -> Tensor:
        """In float32, with the edit in it."""
        return edit.apply(name, self.layer.attention_module.get_parameter(name).float())

    def attention(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Attention]:
        """What the layer's attention is given, once the edit is folded in, unrounded."""
        with edit.folded(self.layer.attention_module):
            return [self.layer.at(batch).attention() for batch in batches]

    def rows(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Cached]:
        return [row for seen in self.attention(batches, edit) for row in seen.rows]

    def samples(self, batches: Sequence[Batch], edit: LayerEdit) -> list[Sensitivity]:
        seen = self.attention(batches, edit)
        module = self.layer.attention_module
        directions = sampling.output_directions(module, seen[0], _QUERIES_PER_ROW, self.seed)
        with in_tf32():
            return [sample for each in seen for sample in sampling.sensitivities(each, directions)]

    def prefers(self, edit: LayerEdit, to: LayerEdit, trials: Sequence[list[Batch]]) -> bool:
        """Whether `edit` has less error in every trial."""
        errors = (self.errors(batches, [edit, to]) for batches in trials if batches)
        return all(ours < theirs for ours, theirs in errors)

    def errors(self, batches: Sequence[Batch], edits: Sequence[LayerEdit]) -> Tensor:
        """How far the layer's output is from the source's, with each edit as it is stored.

        The cache is rounded. It runs the real module on real positions, so it also catches an
        edit that was found under a wrong idea of the layer.
        """
        edits = [self.store.rounded(edit, self.layer.attention_module) for edit in edits]
        rows = sum(len(batch.rows) for batch in batches)
        queries, by_row = min(_QUERIES_PER_ROW, _QUERIES_PER_TRIAL // rows), []
        for batch in batches:
            (source,) = self.attention([batch], LayerEdit())
            edited = [self.attention([batch], e)[0] if e.maps else source for e in edits]
            caches = [source.cached, *(self.rounding.applied(seen.cached) for seen in edited)]
            for row in zip(*(cached.rows(batch.lengths) for cached in caches), strict=True):
                by_row.append(self._row_errors(row, queries, source.variant))
        return torch.stack(by_row).sum(0).cpu()

    def _row_errors(self, versions: Sequence[Cached], queries: int, variant: Variant) -> Tensor:
        """Of each version of one row, from the first."""
        length = len(versions[0].q)
        stride = max(1, length // queries)
        some = slice((length - 1) % stride, None, stride)
        at = torch.arange(length)[some]
        with in_tf32():
            truth, *others = (exact_attention(x.q[some], x.k, x.v, at, variant) for x in versions)
            return torch.stack([self.projected(x - truth).square().sum() for x in others])

    def projected(self, attended: Tensor) -> Tensor:
        """[queries, heads, dim] through the output projection."""
        return attended.flatten(1) if self.weight is None else attended.flatten(1) @ self.weight.T

    @cached_property
    def weight(self) -> Tensor | None:
        weight = output_weight(self.layer.attention_module)
        return None if weight is None else weight.float()
