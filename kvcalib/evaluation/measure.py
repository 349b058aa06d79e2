"""One pass that carries the unquantised stream and each fp8 stream through the model together."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.data.rows import Row, Rows
from kvcalib.errors import ActivationError
from kvcalib.prediction import Prediction
from kvcalib.results import LayerQuality, PositionQuality, Quality, TensorQuality
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.intercept import Attend
from kvcalib.runtime.job import Job
from kvcalib.runtime.runner import Logits
from kvcalib.runtime.tally import Tally, Totals, combine
from kvcalib.scales import KINDS, Kind

from . import probes
from .cache import Fp8Cache, is_decoded
from .interval import confidence_interval

# Positions are reported in bands: the first 256, and then each doubling.
_BAND_EDGES = torch.tensor([256 << doubling for doubling in range(20)])


@dataclass(frozen=True)
class _Launch:
    """The streams that one engine's figures come from."""

    prefill: Fp8Cache
    decode: Fp8Cache

    @property
    def fullest(self) -> Fp8Cache:
        """The phase that rounds the most: the one whose Q is fp8, if only one is."""
        return self.decode if self.decode.fp8_query > self.prefill.fp8_query else self.prefill

    @property
    def streams(self) -> tuple[Fp8Cache, ...]:
        return self.prefill, self.decode, self.prefill.unscaled()


def measure(job: Job, predictions: Mapping[str, Prediction], rows: Rows) -> dict[str, Quality]:
    launches = {
        name: _Launch(Fp8Cache.of(prediction, "prefill"), Fp8Cache.of(prediction, "decode"))
        for name, prediction in predictions.items()
    }
    distinct = list(dict.fromkeys(launches.values()))
    caches = list(dict.fromkeys(cache for launch in distinct for cache in launch.streams))

    def streams(tally: Tally) -> dict[Fp8Cache | None, Attend]:
        probed = {cache for launch in distinct for cache in (launch.prefill, launch.decode)}
        return {None: partial(_unquantised, tally, distinct)} | {
            cache: partial(_probed, tally, cache) if cache in probed else cache.run
            for cache in caches
        }

    job.announce("Verifying", rows, rows.tokens * (len(caches) + 2))  # the probes cost one more
    totals = _run(job, rows, "Verifying", streams)
    return {name: _quality(job, totals, launch, rows) for name, launch in launches.items()}


def measure_kl(job: Job, caches: Sequence[Fp8Cache], rows: Rows) -> list[float]:
    """The KL alone, of several ways of running the model."""
    streams = {None: Attention.unquantised} | {cache: cache.run for cache in caches}
    totals = _run(job, rows, "Comparing", lambda tally: streams)
    return [_mean(totals["bands", cache], 1) for cache in caches]


def _run(
    job: Job, rows: Rows, stage: str, streams: Callable[[Tally], Mapping[Any, Attend]]
) -> Totals:
    """The stream named None is the unquantised one."""
    mine = job.ranks.share(range(len(rows.rows)))

    def work(batch_tokens: int) -> Tally:
        tally = Tally()
        job.runner.run(
            [rows.rows[index] for index in mine],
            streams(tally),
            batch_tokens=batch_tokens,
            stage=stage,
            progress=job.progress,
            after_layer=tally.check_finite,
            on_logits=partial(_compare, tally, rows.rows, torch.tensor(mine)),
        )
        return tally.on_host()

    return combine(job.on_every_rank(work))


def _unquantised(tally: Tally, launches: Sequence[_Launch], attention: Attention) -> Tensor:
    """Rounding is probed here, on sound inputs, so that a fault shows in its own layer alone."""
    tally.note_ranges(attention)
    for cache in dict.fromkeys(launch.fullest for launch in launches):
        if not cache.covers(attention.layer):
            continue
        counts = [probes.range_counts(attention, cache, kind) for kind in KINDS]
        tally.add(("counts", cache, attention.layer), torch.stack(counts))
        tally.add(("rounding", cache, attention.layer), probes.rounding_error(attention, cache))
    return attention.unquantised()


def _probed(tally: Tally, cache: Fp8Cache, attention: Attention) -> Tensor:
    if not cache.covers(attention.layer):
        return attention.unquantised()
    attended = cache.attend(attention)
    tally.add(("path", cache, attention.layer), probes.path_error(attention, cache, attended))
    return attention.output(attended)


def _compare(tally: Tally, rows: Sequence[Row], mine: Tensor, logits: Logits) -> None:
    """For each band of positions, and each row: tokens, summed KL, and agreeing top tokens."""
    truth = logits.streams[None].float().log_softmax(-1)
    if truth.isnan().any():
        raise ActivationError(
            "The model's logits hold nan, with no fp8 in use.",
            "Check the last layer's weights. For a float16 model, try --dtype float32.",
        )
    weights, best = truth.exp(), truth.argmax(-1)
    of_row = mine[logits.rows]
    lengths = torch.tensor([len(row) for row in rows])[of_row]
    decoded = is_decoded(logits.positions, lengths).to(truth.device)
    bands = torch.bucketize(logits.positions, _BAND_EDGES, right=True).to(truth.device)
    groupings = {
        "bands": (bands, len(_BAND_EDGES) + 1),
        "rows": (of_row.to(truth.device), len(rows)),
    }
    for cache, values in logits.streams.items():
        if cache is not None:
            guess = values.float().log_softmax(-1)
            kl = torch.where(weights > 0, weights * (truth - guess), 0).sum(-1)
            figures = torch.stack([torch.ones_like(kl), kl, guess.argmax(-1) == best], 1).double()
            if cache.phase == "decode":
                figures = torch.where(decoded[:, None], figures, 0)
            for name, (groups, count) in groupings.items():
                tally.add((name, cache), figures.new_zeros(count, 3).index_add_(0, groups, figures))


def _quality(job: Job, totals: Totals, launch: _Launch, rows: Rows) -> Quality:
    prefill, decode, unscaled = (totals["bands", cache] for cache in launch.streams)
    scaled, _, plain = (totals["rows", cache] for cache in launch.streams)
    edges = [0, *_BAND_EDGES.tolist()]
    return Quality(
        tokens=rows.tokens,
        rows=len(rows.rows),
        longest_position=rows.longest,
        kl=_mean(prefill, 1),
        kl_decode=_mean(decode, 1),
        kl_unscaled=_mean(unscaled, 1),
        kl_interval=confidence_interval(scaled[:, 1], scaled[:, 0]),
        gain_interval=confidence_interval(plain[:, 1] - scaled[:, 1], scaled[:, 0]),
        top1_agreement=_mean(prefill, 2),
        kernel=kernel_for(job.runner.compute.device),
        layers=tuple(_layer(totals, launch, scales.layer) for scales in launch.prefill.layers),
        positions=tuple(
            PositionQuality(
                start=edges[band],
                end=min(edges[band + 1], rows.longest),
                tokens=int(prefill[band, 0]),
                kl=_mean(prefill[band, None], 1),
                kl_decode=_mean(decode[band, None], 1),
            )
            for band in prefill[:, 0].nonzero()[0]
        ),
    )


def _layer(totals: Totals, launch: _Launch, layer: int) -> LayerQuality:
    def tensor(kind: Kind) -> TensorQuality:
        index = KINDS.index(kind)
        values, clipped, flushed = totals["counts", launch.fullest, layer][index].tolist()
        amax = float(totals["amax", layer][index, 0])
        return TensorQuality(amax, clipped / max(values, 1), flushed / max(values, 1))

    def error(name: str, cache: Fp8Cache) -> float:
        difference, size = totals[name, cache, layer].tolist()
        return math.sqrt(difference / max(size, 1e-60))

    return LayerQuality(
        layer=layer,
        q=tensor("q") if launch.fullest.fp8_query else None,
        k=tensor("k"),
        v=tensor("v"),
        attention_error=error("rounding", launch.fullest),
        prefill_error=error("path", launch.prefill),
        decode_error=error("path", launch.decode),
    )


def _mean(bands: NDArray[Any], column: int) -> float:
    return float(bands[:, column].sum() / max(bands[:, 0].sum(), 1))
