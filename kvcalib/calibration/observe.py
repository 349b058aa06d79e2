"""One pass of the calibration rows through the unquantised model, which yields every scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from kvcalib.cache_format import E4M3
from kvcalib.data.rows import Row, Rows
from kvcalib.options import Recipe
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.forward import Layer
from kvcalib.runtime.job import Job
from kvcalib.runtime.maxima import finite_maxima, maxima
from kvcalib.scales import KINDS, Kind, LayerScales

from . import sampling
from .edits.maps import LayerEdit
from .search import Mantissas, search_mantissas, searched_scales
from .sensitivity import Sensitivity

# The smallest float16: some loaders round a scale to the model's dtype, and it must not become 0.
_SMALLEST_SCALE = 2.0**-24
# An edit for NVFP4 is chosen by how it rounds at such scales, and no search follows it.
_POWERS_OF_TWO: Mantissas = dict.fromkeys(KINDS, (1.0,))


@dataclass(frozen=True)
class LayerRange:
    """The largest magnitudes that reach a layer's cache: one of each kind, or one per KV head."""

    layer: int
    amax: dict[Kind, tuple[float, ...]]


@dataclass(frozen=True)
class Calibration:
    ranges: list[LayerRange]
    scales: list[LayerScales]


@dataclass(frozen=True)
class _Rows:
    """All of `rest` and `sampled` count for the maxima. The search looks at `sampled`, and at
    `stretched`: some of them again, at the far `positions`."""

    rest: tuple[Row, ...]
    sampled: tuple[Row, ...]
    stretched: list[Row]
    positions: list[Row]


@dataclass(frozen=True)
class _Observed:
    """One layer on one rank. Only the leader has mantissas."""

    amax: Tensor
    mantissas: Mantissas | None = None


def measure_scales(
    job: Job, rows: Rows, recipe: Recipe, edits: Mapping[int, LayerEdit]
) -> Calibration:
    """Of the model as it will be once it has these `edits`."""
    if recipe.cache.scales_itself:
        return Calibration([], [])
    decoder = job.checkpoint.decoder
    count = sampling.count_sample_rows(rows.rows) if recipe.method == "search" else 0
    sampled = rows.rows[:count]
    split = _Rows(
        rows.rows[count:], sampled, *sampling.stretched(sampled, decoder.context, recipe.seed)
    )
    job.announce("Calibrating", rows)

    by_rank = job.on_every_rank(_observe, split, recipe, edits)
    calibration = Calibration([], [])
    for layer, leader in by_rank[0].items():
        amax = torch.stack([rank[layer].amax for rank in by_rank if rank]).amax(0)
        seen = LayerRange(layer, dict(zip(KINDS, map(tuple, amax.tolist()), strict=True)))
        scales = _amax_scales(seen, recipe.headroom)
        calibration.ranges.append(seen)
        mantissas = _POWERS_OF_TWO if edits and not recipe.cache.is_fp8 else leader.mantissas
        calibration.scales.append(searched_scales(scales, mantissas) if mantissas else scales)
    return calibration


def _observe(
    job: Job, rows: _Rows, recipe: Recipe, edits: Mapping[int, LayerEdit]
) -> dict[int, _Observed]:
    """The leader alone takes the sampled rows, so the scales do not depend on the ranks' number."""
    decoder, per_head = job.checkpoint.decoder, recipe.granularity == "head"
    rest = job.batches(job.ranks.share(rows.rest))
    sampled = job.batches(rows.sampled) if job.ranks.leads else []
    stretched = job.batches(rows.stretched, rows.positions) if job.ranks.leads else []
    observed, last = {}, max(decoder.attention)
    is_latent = decoder.is_mla and not job.expands_latent
    with job.forward([*rest, *sampled, *stretched], stage="Calibrating") as forward:
        for layer in forward.layers():
            observer = _Observer(layer, per_head, recipe.seed)
            with edits.get(layer.index, LayerEdit()).folded(layer.attention_module):
                for step in layer.steps():
                    uses = step.batch not in stretched, step.batch not in rest
                    if layer.index == last:  # nothing after it has a scale
                        observer.look(*uses, step.attention())
                    else:
                        step.advance(attend=partial(observer.attend, *uses))
            samples = observer.samples
            mantissas = search_mantissas(samples, per_head, is_latent) if samples else None
            observed[layer.index] = _Observed(
                finite_maxima(layer.index, observer.maxima), mantissas
            )
            samples.clear()  # before the next layer's weights arrive
    return observed


@dataclass
class _Observer:
    """What one layer's attention has been given so far."""

    layer: Layer
    per_head: bool
    seed: int
    maxima: list[Tensor] = field(default_factory=list)
    samples: list[Sensitivity] = field(default_factory=list)
    directions: Tensor | None = None

    def look(self, for_maxima: bool, sampled: bool, attention: Attention) -> None:
        if sampled:
            if self.directions is None:
                self.directions = sampling.output_directions(
                    self.layer.attention_module, attention, sampling.QUERIES_PER_ROW, self.seed
                )
            self.samples += sampling.sensitivities(attention, self.directions)
        if for_maxima:
            self.maxima.append(maxima(attention, self.per_head))

    def attend(self, for_maxima: bool, sampled: bool, attention: Attention) -> Tensor:
        self.look(for_maxima, sampled, attention)
        return attention.unquantised()


def _amax_scale(amax: float, headroom: float) -> float:
    """Any scale holds an all-zero tensor, so it gets 1.0."""
    return max(headroom * amax / E4M3.largest, _SMALLEST_SCALE) if amax else 1.0


def _amax_scales(seen: LayerRange, headroom: float) -> LayerScales:
    q, k, v = (tuple(_amax_scale(amax, headroom) for amax in seen.amax[kind]) for kind in KINDS)
    return LayerScales(seen.layer, k, v, q)
