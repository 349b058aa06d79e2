"""The fp8 window: the magnitudes that a scale lets the cache hold."""

import math
from dataclasses import dataclass

from kvcalib.cache_format import FORMATS, CacheDtype
from kvcalib.prediction import Prediction
from kvcalib.results import Quality, TensorQuality
from kvcalib.scales import Kind

Span = tuple[float, float]


@dataclass(frozen=True)
class Window:
    """One layer's Q, K or V. With one scale for the tensor, the two spans are equal.

    Both are None if a scale is not finite and positive. `every_head` is None as well if the heads'
    windows do not overlap.
    """

    layer: int
    some_head: Span | None
    every_head: Span | None
    seen: TensorQuality | None


def element_type(prediction: Prediction, kind: Kind) -> CacheDtype | None:
    """None if this tensor has no static scale. A quantised Q is e4m3 whatever the cache is."""
    if not prediction.kv_cache_dtype.is_calibrated:
        return None
    if kind != "q":
        return prediction.kv_cache_dtype
    quantised = prediction.fp8_query_in_prefill or prediction.fp8_query_in_decode
    return CacheDtype.FP8_E4M3 if quantised else None


def windows(prediction: Prediction, quality: Quality | None, kind: Kind) -> list[Window]:
    dtype = element_type(prediction, kind)
    if dtype is None:
        return []
    least, most = FORMATS[dtype].smallest, FORMATS[dtype].largest
    seen = {layer.layer: getattr(layer, kind) for layer in quality.layers} if quality else {}
    found = []
    for layer in prediction.layers:
        scales, some, every = layer.of(kind), None, None
        if all(scale * least > 0 and scale * most < math.inf for scale in scales):
            some = (min(scales) * least, max(scales) * most)
            if max(scales) * least < min(scales) * most:
                every = (max(scales) * least, min(scales) * most)
        found.append(Window(layer.layer, some, every, seen.get(layer.layer)))
    return found
