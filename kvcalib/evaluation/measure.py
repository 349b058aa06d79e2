"""Run held-out text as each engine would, and sum up what fp8 cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.data.rows import Rows
from kvcalib.prediction import Prediction
from kvcalib.results import LayerQuality, PositionQuality, Quality, TensorQuality
from kvcalib.runtime.job import Job
from kvcalib.scales import KINDS, Kind

from .cache import Fp8Cache
from .interval import confidence_interval
from .scores import Scores
from .streams import LayerSums, Streams, run_streams

# Positions are reported in bands: the first 256, and then each doubling.
_BAND_EDGES = (0, *(256 << doubling for doubling in range(20)))


@dataclass(frozen=True)
class _Launch:
    """The streams that one engine's figures come from."""

    prefill: Fp8Cache
    decode: Fp8Cache

    @property
    def coarsest(self) -> Fp8Cache:
        """The phase that rounds the most: the one whose Q is fp8, if only one is."""
        return self.decode if self.decode.fp8_query > self.prefill.fp8_query else self.prefill

    @property
    def unscaled(self) -> Fp8Cache:
        return self.prefill.unscaled()


def measure(job: Job, predictions: Mapping[str, Prediction], rows: Rows) -> dict[str, Quality]:
    launches = {
        name: _Launch(Fp8Cache.of(prediction, "prefill"), Fp8Cache.of(prediction, "decode"))
        for name, prediction in predictions.items()
    }
    phases = [cache for launch in launches.values() for cache in (launch.prefill, launch.decode)]
    streams = Streams(
        list(dict.fromkeys([*phases, *(launch.unscaled for launch in launches.values())])),
        rounding_probed={launch.coarsest for launch in launches.values()},
        path_probed=set(phases),
    )
    # The unquantised stream costs one more pass, and the probes about as much.
    job.announce("Verifying", rows, rows.tokens * (len(streams.caches) + 2))
    scores, layers = run_streams(job, rows, streams, "Verifying")
    return {name: _quality(job, launch, rows, scores, layers) for name, launch in launches.items()}


def measure_kl(job: Job, caches: Sequence[Fp8Cache], rows: Rows) -> list[float]:
    """The KL alone, of several ways of running the model."""
    scores, _ = run_streams(job, rows, Streams(list(dict.fromkeys(caches))), "Comparing")
    return [_mean(scores.kl[cache]) for cache in caches]


def _quality(
    job: Job, launch: _Launch, rows: Rows, scores: Scores, layers: Mapping[int, LayerSums]
) -> Quality:
    prefill, decode, unscaled = (
        scores.kl[cache] for cache in (launch.prefill, launch.decode, launch.unscaled)
    )
    decoded = scores.counted(launch.decode)

    def interval(values: Tensor) -> tuple[float, float] | None:
        by_row = torch.bincount(scores.rows, values)
        return confidence_interval(by_row.numpy(), scores.lengths.numpy())

    def band(start: int, end: int) -> PositionQuality:
        inside = (start <= scores.positions) & (scores.positions < end)
        figures = _mean(prefill[inside]), _mean(decode[inside & decoded])
        return PositionQuality(start, min(end, rows.longest), int(inside.sum()), *figures)

    return Quality(
        tokens=rows.tokens,
        rows=len(rows.rows),
        longest_position=rows.longest,
        kl=_mean(prefill),
        kl_decode=_mean(decode[decoded]),
        kl_unscaled=_mean(unscaled),
        kl_interval=interval(prefill),
        gain_interval=interval(unscaled - prefill),
        top1_agreement=_mean(scores.agrees[launch.prefill]),
        kernel=kernel_for(job.compute.device),
        layers=tuple(_layer(s.layer, layers[s.layer], launch) for s in launch.prefill.layers),
        positions=tuple(band(*ends) for ends in pairwise(_BAND_EDGES) if ends[0] < rows.longest),
    )


def _layer(layer: int, sums: LayerSums, launch: _Launch) -> LayerQuality:
    rounding, prefill, decode = (
        sums.rounding[launch.coarsest],
        sums.path[launch.prefill],
        sums.path[launch.decode],
    )

    def tensor(kind: Kind) -> TensorQuality:
        index = KINDS.index(kind)
        values = max(float(rounding.values[index].sum()), 1)
        shares = (float(x[index].sum()) / values for x in (rounding.clipped, rounding.underflowed))
        return TensorQuality(float(sums.amax[index, 0]), *shares)

    return LayerQuality(
        layer=layer,
        q=tensor("q") if launch.coarsest.fp8_query else None,
        k=tensor("k"),
        v=tensor("v"),
        attention_error=_relative(rounding.error, rounding.size),
        prefill_error=_relative(prefill.error, prefill.size),
        decode_error=_relative(decode.error, decode.size),
    )


def _mean(values: Tensor) -> float:
    return float(values.sum()) / max(len(values), 1)


def _relative(error: Tensor, size: Tensor) -> float:
    """From two squared norms."""
    return math.sqrt(float(error.sum()) / max(float(size.sum()), 1e-60))
