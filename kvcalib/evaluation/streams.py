"""One pass that carries the 16-bit stream and each fp8 stream through the model together."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add

import torch
from torch import Tensor

from kvcalib.data.rows import Rows
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.forward import Layer
from kvcalib.runtime.job import Job
from kvcalib.runtime.maxima import finite_maxima, maxima

from .cache import Fp8Cache
from .probes import PathError, Rounding, probe_path, probe_rounding
from .scores import UNQUANTISED, Scores


@dataclass(frozen=True)
class Streams:
    """The fp8 streams to run, and those of them whose layers are probed too."""

    caches: Sequence[Fp8Cache]
    rounding_probed: Collection[Fp8Cache] = ()
    path_probed: Collection[Fp8Cache] = ()


@dataclass(frozen=True)
class LayerSums:
    """What the probes found in one layer, for each stream that has an fp8 cache there."""

    amax: Tensor
    rounding: dict[Fp8Cache, Rounding]
    path: dict[Fp8Cache, PathError]

    def __add__(self, other: "LayerSums") -> "LayerSums":
        return LayerSums(
            torch.maximum(self.amax, other.amax),
            {cache: sums + other.rounding[cache] for cache, sums in self.rounding.items()},
            {cache: sums + other.path[cache] for cache, sums in self.path.items()},
        )


def run_streams(
    job: Job, rows: Rows, streams: Streams, stage: str
) -> tuple[Scores, dict[int, LayerSums]]:
    """Each token's scores and each layer's sums, over all ranks."""
    scores, by_rank = zip(*job.on_every_rank(_run_share, rows, streams, stage), strict=True)
    layers = {n: reduce(add, (rank[n] for rank in by_rank if rank)) for n in by_rank[0]}
    return reduce(add, scores), layers


def _run_share(
    job: Job, rows: Rows, streams: Streams, stage: str
) -> tuple[Scores, dict[int, LayerSums]]:
    mine = job.ranks.share(range(len(rows.rows)))
    batches = job.batches([rows.rows[index] for index in mine])
    scores, layers = Scores.empty(rows.rows, streams.caches), {}
    with job.forward(batches, [UNQUANTISED, *streams.caches], stage=stage, logits=True) as forward:
        for layer in forward.layers():
            probes = _Probes(layer, streams)
            for step in layer.steps():
                step.advance(UNQUANTISED, probes.unquantised)
                for cache in streams.caches:
                    step.advance(cache, partial(probes.through, cache))
            layers[layer.index] = probes.sums()
        for logits in forward.logits():
            scores.record(torch.tensor(mine)[logits.rows], logits)
    return scores, layers


@dataclass
class _Probes:
    """The attention of one layer's streams, which measures as it goes."""

    layer: Layer
    streams: Streams
    maxima: list[Tensor] = field(default_factory=list)
    rounding: dict[Fp8Cache, list[Rounding]] = field(default_factory=dict)
    path: dict[Fp8Cache, list[PathError]] = field(default_factory=dict)

    def unquantised(self, attention: Attention) -> Tensor:
        """Rounding is probed here, on sound inputs, so that a fault shows in its own layer."""
        self.maxima.append(maxima(attention))
        for cache in self.streams.rounding_probed:
            if cache.covers(attention.layer):
                self.rounding.setdefault(cache, []).append(probe_rounding(attention, cache))
        return attention.unquantised()

    def through(self, cache: Fp8Cache, attention: Attention) -> Tensor:
        if cache not in self.streams.path_probed or not cache.covers(attention.layer):
            return cache.run(attention)
        attended = cache.attend(attention)
        self.path.setdefault(cache, []).append(probe_path(attention, cache, attended))
        return attention.output(attended)

    def sums(self) -> LayerSums:
        return LayerSums(
            finite_maxima(self.layer.index, self.maxima),
            {cache: reduce(add, parts).on_host() for cache, parts in self.rounding.items()},
            {cache: reduce(add, parts).on_host() for cache, parts in self.path.items()},
        )
