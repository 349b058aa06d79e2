"""A layer's figures, and those of each of its KV heads, from the probes' sums."""

import torch
from torch import Tensor

from kvcalib.results import HeadQuality, LayerQuality, TensorQuality
from kvcalib.scales import KINDS

from .cache import PhaseCaches
from .probes import Change
from .streams import LayerSums


def layer_quality(layer: int, sums: LayerSums, launch: PhaseCaches) -> LayerQuality:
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
