"""The largest magnitudes that reach each layer's cache, and the scales that just hold them."""

from dataclasses import dataclass

from kvcalib.cache_format import E4M3
from kvcalib.scales import KINDS, Kind, LayerScales

# The smallest float16: some loaders round a scale to the model's dtype, and it must not become 0.
SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class LayerRange:
    """Each kind has one maximum, or one per KV head."""

    layer: int
    amax: dict[Kind, tuple[float, ...]]


def amax_scale(amax: float, headroom: float) -> float:
    """Any scale holds an all-zero tensor, so it gets 1.0."""
    return max(headroom * amax / E4M3.largest, SMALLEST_SCALE) if amax else 1.0


def amax_scales(seen: LayerRange, headroom: float) -> LayerScales:
    q, k, v = (tuple(amax_scale(amax, headroom) for amax in seen.amax[kind]) for kind in KINDS)
    return LayerScales(seen.layer, k, v, q)
