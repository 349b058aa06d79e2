"""One pass that carries the 16-bit stream and each fp8 stream through the model together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from operator import add
from typing import TypeVar

import torch
from torch import Tensor

from kvcalib.data.held_out import HeldOut
from kvcalib.runtime.attention import Attention, output_weight
from kvcalib.runtime.batches import Batch
from kvcalib.runtime.forward import ForwardPass, Layer, Logits
from kvcalib.runtime.job import Job
from kvcalib.runtime.maxima import finite_maxima, maxima

from .cache import QuantisedCache, decode_stride, needs_reference
from .probes import Change, Probe, Ranges, Sums
from .scores import AGAIN, REFERENCE, UNQUANTISED, Scores

S = TypeVar("S", bound=Sums)


@dataclass(frozen=True)
class Streams:
    """The fp8 streams to run, and those of them whose layers are probed too.

    KL is measured from the `reference` model or, without one, from the 16-bit stream. The
    streams `on_reference` are fp8 caches of that model.
    """

    caches: Sequence[QuantisedCache]
    reference: Job | None = None
    on_reference: Sequence[QuantisedCache] = ()
    rounding_probed: Collection[QuantisedCache] = ()
    path_probed: Collection[QuantisedCache] = ()
    with_floor: bool = False

    @cached_property
    def followed_by_decode(self) -> set[QuantisedCache]:
        """The prefill streams from which the next stream takes the tokens it does not decode."""
        probed = [cache for cache in self.caches if cache in self.path_probed]
        return {a for a, b in pairwise(probed) if a == b.in_prefill}


@dataclass(frozen=True)
class LayerSums:
    """What the probes found in one layer, for each stream that has an fp8 cache there."""

    amax: Tensor
    largest_score: float
    ranges: dict[QuantisedCache, Ranges]
    rounding: dict[QuantisedCache, Change]
    path: dict[QuantisedCache, Change]
    on_reference: bool = False  # the fused kernels cannot run it

    def __add__(self, other: "LayerSums") -> "LayerSums":
        return LayerSums(
            torch.maximum(self.amax, other.amax),
            max(self.largest_score, other.largest_score),
            {cache: sums + other.ranges[cache] for cache, sums in self.ranges.items()},
            {cache: sums + other.rounding[cache] for cache, sums in self.rounding.items()},
            {cache: sums + other.path[cache] for cache, sums in self.path.items()},
            self.on_reference,
        )


def run_streams(
    job: Job, rows: HeldOut, streams: Streams, stage: str
) -> tuple[Scores, dict[int, LayerSums]]:
    """Each token's scores and each layer's sums, over all ranks."""
    scores, by_rank = zip(*job.on_every_rank(_run_share, rows, streams, stage), strict=True)
    layers = {n: reduce(add, (rank[n] for rank in by_rank if rank)) for n in by_rank[0]}
    return reduce(add, scores), layers


def _run_share(
    job: Job, rows: HeldOut, streams: Streams, stage: str
) -> tuple[Scores, dict[int, LayerSums]]:
    mine = job.ranks.share(range(len(rows.rows)))
    places = rows.positions and [rows.positions[index] for index in mine]
    batches = job.batches([rows.rows[index] for index in mine], places)
    names = [UNQUANTISED, *[AGAIN] * streams.with_floor, *streams.caches]
    on_reference = [REFERENCE, *streams.on_reference] if streams.reference else []
    scores, layers = Scores.empty(rows, [*names, *on_reference]), {}
    with ExitStack() as passes:
        reference = None
        if streams.reference:
            other = replace(streams.reference, batch_tokens=job.batch_tokens)
            reference = passes.enter_context(_run_reference(other, batches, streams.on_reference))
        forward = passes.enter_context(job.forward(batches, names, stage=stage, logits=True))
        for layer in forward.layers():
            probes = _Probes(layer, streams)
            for step in layer.steps():
                step.advance(UNQUANTISED, probes.unquantised)
                if streams.with_floor:
                    step.advance(AGAIN, _in_another_order)
                for cache in streams.caches:
                    step.advance(cache, partial(probes.through, cache))
            layers[layer.index] = probes.sums()
        for logits in _side_by_side(forward, reference):
            scores.record(torch.tensor(mine)[logits.rows], logits)
    return scores, layers


def _in_another_order(attention: Attention) -> Tensor:
    """The same attention, with the channels of Q and K reversed. Only its rounding differs."""
    return attention.by_groups(
        lambda some: replace(some, q=some.q.flip(-1), k=some.k.flip(-1)).unquantised()
    )


@contextmanager
def _run_reference(
    job: Job, batches: Sequence[Batch], caches: Sequence[QuantisedCache]
) -> Iterator[ForwardPass]:
    """Yields the pass with only its logits left to compute."""
    names = [REFERENCE, *caches]
    with job.forward(batches, names, stage="Running the reference", logits=True) as forward:
        for layer in forward.layers():
            for step in layer.steps():
                step.advance(REFERENCE)
                for cache in caches:
                    step.advance(cache, cache.run)
        yield forward


def _side_by_side(forward: ForwardPass, reference: ForwardPass | None) -> Iterator[Logits]:
    if reference is None:
        yield from forward.logits()
        return
    tokens = min(forward.logits_at_once, reference.logits_at_once)
    for ours, theirs in zip(forward.logits(tokens), reference.logits(tokens), strict=True):
        yield replace(ours, streams={**ours.streams, **theirs.streams})


@dataclass
class _Probes:
    """The attention of one layer's streams, which measures as it goes."""

    layer: Layer
    streams: Streams
    on_reference: bool = False
    prefilled: dict[QuantisedCache, Tensor] = field(default_factory=dict)
    maxima: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    ranges: dict[QuantisedCache, list[Ranges]] = field(default_factory=lambda: defaultdict(list))
    rounding: dict[QuantisedCache, list[Change]] = field(default_factory=lambda: defaultdict(list))
    path: dict[QuantisedCache, list[Change]] = field(default_factory=lambda: defaultdict(list))

    def unquantised(self, attention: Attention) -> Tensor:
        """Rounding is probed here, on sound inputs, so that a fault shows in its own layer."""
        self.maxima += (maxima(some, per_head=True) for some in attention.in_groups())
        self.on_reference = needs_reference(attention)
        for cache in self.streams.rounding_probed:
            if cache.covers(attention.layer):
                probe = self._probe(attention, cache)
                self.scores.append(probe.largest_score())
                self.ranges[cache].append(probe.ranges())
                self.rounding[cache].append(probe.rounding())
        return attention.unquantised()

    def through(self, cache: QuantisedCache, attention: Attention) -> Tensor:
        if cache not in self.streams.path_probed or not cache.covers(attention.layer):
            return cache.run(attention)
        prefilled = self.prefilled.pop(cache.in_prefill, None)
        attended = cache.attend(attention, prefilled)
        if cache in self.streams.followed_by_decode and decode_stride(max(attention.lengths)) > 1:
            self.prefilled[cache] = attended.clone()
        self.path[cache].append(self._probe(attention, cache).path(attended))
        return attention.padded(attended)

    def sums(self) -> LayerSums:
        return LayerSums(
            finite_maxima(self.layer.index, self.maxima),
            max(map(float, self.scores), default=0.0),
            _totals(self.ranges),
            _totals(self.rounding),
            _totals(self.path),
            self.on_reference,
        )

    def _probe(self, attention: Attention, cache: QuantisedCache) -> Probe:
        return Probe(attention, cache, output_weight(self.layer.attention_module))


def _totals(by_batch: Mapping[QuantisedCache, Iterable[S]]) -> dict[QuantisedCache, S]:
    return {cache: reduce(add, parts).on_host() for cache, parts in by_batch.items()}
