"""Run held-out text as each engine would, and sum up what its cache cost."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from kvcalib.attention import kernel_for
from kvcalib.evaluation.figures import mean
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.prediction import Prediction
from kvcalib.results import HeadQuality, LayerQuality, Quality, TensorQuality
from kvcalib.runtime.job import Job
from kvcalib.scales import KINDS

from .cache import PhaseCaches
from .probes import Change
from .scores import AGAIN, UNQUANTISED, Scores
from .streams import LayerSums, Streams, run_streams


def measure(given: CheckInput, predictions: Sequence[Prediction]) -> list[Quality]:
    """Launches share one pass, unless one caches an MLA model's latent and another its K and V."""
    qualities: dict[int, Quality] = {}
    for job, alike in given.jobs_for(predictions):
        qualities |= zip(alike, _measure(given, job, alike.values()), strict=True)
    return [qualities[number] for number in range(len(predictions))]


def rehearse_check(given: CheckInput, predictions: Sequence[Prediction]) -> None:
    """The passes of `measure`, for `Job.rehearse`."""
    for job, alike in given.jobs_for(predictions):
        _run(given, job, alike.values())


def _measure(given: CheckInput, job: Job, predictions: Iterable[Prediction]) -> list[Quality]:
    launches, scores, layers = _run(given, job, predictions)
    return [_quality(given, launch, scores, layers) for launch in launches]


def _run(
    given: CheckInput, job: Job, predictions: Iterable[Prediction]
) -> tuple[list[PhaseCaches], Scores, dict[int, LayerSums]]:
    model = "reference" if given.is_edit_proof else "checkpoint"
    launches = [PhaseCaches.of(prediction, model) for prediction in predictions]
    phases = [cache for launch in launches for cache in launch.phases]
    caches = dict.fromkeys([*phases, *(launch.unscaled for launch in launches)])
    streams = Streams(
        [cache for cache in caches if cache.model == "checkpoint"],
        given.reference_job,
        on_reference=[cache for cache in caches if cache.model == "reference"],
        rounding_probed={launch.coarsest for launch in launches},
        path_probed=set(phases),
        with_floor=True,
    )
    text = given.simulated_text
    job.announce("Verifying", text)
    return launches, *run_streams(job, text, streams, "Verifying")


def _quality(
    given: CheckInput, launch: PhaseCaches, scores: Scores, layers: Mapping[int, LayerSums]
) -> Quality:
    text, parts, max_kl = scores.text, scores.parts(launch), given.options.max_kl
    prefill, unscaled = scores[launch.prefill], scores[launch.unscaled]
    tokens, kl, kl_decode = parts.figures()
    kl_weights = mean(scores[UNQUANTISED].kl)
    on_reference = any(layers[scales.layer].on_reference for scales in launch.prefill.layers)
    fused = launch.prefill.dtype.is_fp8 and not on_reference
    return Quality(
        tokens=tokens,
        rows=len(text.rows),
        longest_position=text.reach,
        kl=kl,
        kl_decode=kl_decode,
        kl_unscaled=mean(unscaled.kl),
        kl_floor=mean(scores[AGAIN].own_kl),
        kl_interval=parts.interval(),
        gain_interval=parts.interval(unscaled.kl - prefill.kl),
        top1_agreement=mean(prefill.agrees),
        kernel=kernel_for(given.compute.device) if fused else "reference",
        layers=tuple(_layer(s.layer, layers[s.layer], launch) for s in launch.prefill.layers),
        positions=parts.bands(),
        kinds=parts.kinds(),
        bad_positions=parts.bad_bands(max_kl),
        bad_kinds=parts.bad_kinds(max_kl),
        distinct_tokens=text.distinct_tokens,
        perplexity=_perplexity(scores, launch.prefill),
        perplexity_16bit=_perplexity(scores, UNQUANTISED),
        reference_perplexity=_perplexity(scores, scores.truth),
        max_perplexity=scores.max_perplexity(),
        kl_weights=kl_weights if given.reference else None,
        kl_cache=mean(prefill.own_kl) if given.reference else None,
        max_kl=max_kl,
        passing_max_kl=parts.lowest_limit(at_least=kl_weights),
        longest_row=text.longest,
        unscaled_reference=given.is_edit_proof,
    )


def _perplexity(scores: Scores, stream: Hashable) -> float | None:
    losses = scores[stream].loss[scores.followed]
    return float(losses.mean().exp()) if len(losses) else None


def _layer(layer: int, sums: LayerSums, launch: PhaseCaches) -> LayerQuality:
    q, k, v = _tensors(sums, launch, slice(None))
    prefill, decode = (sums.path[cache] for cache in launch.phases)
    return LayerQuality(
        layer=layer,
        q=q if launch.coarsest.fp8_query else None,
        k=k,
        v=v,
        attention_error=_error(sums.rounding[launch.coarsest]),
        prefill_error=_error(prefill),
        decode_error=_error(decode),
        heads=tuple(_head(head, sums, launch) for head in range(len(prefill.error))),
        largest_score=sums.largest_score,
    )


def _head(head: int, sums: LayerSums, launch: PhaseCaches) -> HeadQuality:
    heads = slice(head, head + 1)
    q, k, v = _tensors(sums, launch, heads)
    errors = {cache: sums.path[cache].error[head] for cache in launch.phases}
    worse = max(errors, key=lambda cache: float(errors[cache].nan_to_num(torch.inf)))
    rounding, path = sums.rounding[launch.coarsest], sums.path[worse]
    return HeadQuality(
        head=head,
        q=q if launch.coarsest.fp8_query else None,
        k=k,
        v=v,
        output_error=_relative(rounding.effect[heads], rounding.output),
        range_error=max(tensor.range_error for tensor in (q, k, v)),
        kernel_error=_error(path, heads),
        kernel_effect=_relative(path.effect[heads], path.output),
        kernel_phase=worse.phase,
    )


def _tensors(sums: LayerSums, launch: PhaseCaches, heads: slice) -> list[TensorQuality]:
    """Q, K and V, over these heads."""
    ranges, output = sums.ranges[launch.coarsest], sums.rounding[launch.coarsest].output
    values = ranges.values[:, heads].sum(1).clamp(min=1)
    clipped, flushed = (x[:, heads].sum(1) / values for x in (ranges.clipped, ranges.underflowed))
    return [
        TensorQuality(
            amax=float(sums.amax[kind, heads].max()),
            clipped=float(clipped[kind]),
            underflowed=float(flushed[kind]),
            range_error=_relative(ranges.effect[kind, heads], output),
        )
        for kind in range(len(KINDS))
    ]


def _error(change: Change, heads: slice = slice(None)) -> float:
    return _relative(change.error[heads], change.size[heads])


def _relative(error: Tensor, size: Tensor) -> float:
    """From squared norms."""
    return float(torch.sqrt(error.sum() / size.sum().clamp(min=1e-60)))
