"""The scales that an attention layer ends up with, given the tensors routed to it."""

import math
import struct
from array import array
from collections.abc import Sequence

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.fixes import RECALIBRATE
from kvcalib.engines.startup import LoadFailure
from kvcalib.scales import LayerScales

from .quantization import Quantization

Routed = Sequence[tuple[str, StoredScale]]


def model_dtype_scales(
    layer: int, routed: Routed, model_dtype: CacheDtype, cache: CacheDtype
) -> LayerScales:
    """layers/quantization/kv_cache.py. Parameters start at -1, in the model's dtype."""
    loaded = {parameter: _single(scale, model_dtype) for parameter, scale in routed}
    q, k, v = (loaded.get(f"{kind}_scale", -1.0) for kind in "qkv")
    if not cache.is_quantised or cache.scales_itself or (k < 0 and v < 0):
        k = v = 1.0
    elif not k > 0:
        reason = "k_scale is missing or not positive, which trips an assertion"
        raise LoadFailure(reason, RECALIBRATE, layer)
    elif not v > 0:
        v = k
    # The log says that a missing q_scale takes k_scale, but that value is then overwritten.
    return LayerScales(layer, (k,), (v,), (q if q > 0 else 1.0,))


def per_tensor_scales(layer: int, routed: Routed) -> LayerScales:
    """compressed_tensors.py: CompressedTensorsKVCacheMethod. It checks only Q's sign."""
    loaded = {parameter: _single(scale, CacheDtype.FLOAT32) for parameter, scale in routed}
    q, k, v = (loaded.get(f"{kind}_scale", 1.0) for kind in "qkv")
    return LayerScales(layer, (k,), (v,), (q if q > 0 else 1.0,))


def per_head_scales(
    layer: int, routed: Routed, quantization: Quantization, decoder: Decoder, tp: int
) -> LayerScales:
    """compressed_tensors.py: _tp_aware_loader. Ranks that share a KV head count once."""
    width = max(decoder.num_kv_heads // tp, 1)
    starts = range(0, decoder.num_kv_heads, width)
    loaded = {f"{kind}_scale": [(1.0,) * width for _ in starts] for kind in "qkv"}
    for parameter, scale in routed:
        if parameter not in loaded:
            continue
        if not quantization.knows_head_counts:
            raise LoadFailure("per-head scales need a config_groups key, even an empty one")
        values = _rounded(scale.values, CacheDtype.FLOAT32)
        if parameter == "q_scale":
            values = _group_maxima(scale, values, decoder.num_heads // decoder.num_kv_heads)
        slices = [values[start : start + width] for start in starts]
        if any(len(part) not in (1, width) for part in slices):
            raise _wrong_length(scale, f"too few for {decoder.num_kv_heads} KV heads at TP {tp}")
        loaded[parameter] = [part * (width // len(part)) for part in slices]
    loaded["q_scale"] = [
        part if all(value > 0 for value in part) else (1.0,) * width for part in loaded["q_scale"]
    ]
    return LayerScales(layer, **{name: sum(parts, ()) for name, parts in loaded.items()})


def _group_maxima(scale: StoredScale, values: tuple[float, ...], group: int) -> tuple[float, ...]:
    if not values or len(values) % group:
        raise _wrong_length(scale, f"which do not divide into groups of {group} query heads")
    parts = (values[start : start + group] for start in range(0, len(values), group))
    return tuple(math.nan if any(map(math.isnan, part)) else max(part) for part in parts)


def _single(scale: StoredScale, dtype: CacheDtype) -> float:
    if len(scale.values) != 1:
        raise _wrong_length(scale, "where the config calls for one")
    return _rounded(scale.values, dtype)[0]


def _rounded(values: tuple[float, ...], dtype: CacheDtype) -> tuple[float, ...]:
    """To nearest even, by hand: importing numpy or ml_dtypes would slow every static check."""
    narrow = {CacheDtype.BFLOAT16: _bfloat16, CacheDtype.FLOAT16: _float16}.get(dtype, float)
    return tuple(map(narrow, array("f", values)))


def _bfloat16(value: float) -> float:
    if math.isnan(value):
        return value
    bits = int.from_bytes(struct.pack(">f", value))
    upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return float(struct.unpack(">f", upper.to_bytes(4))[0])


def _float16(value: float) -> float:
    try:
        return float(struct.unpack("e", struct.pack("e", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _wrong_length(scale: StoredScale, why: str) -> LoadFailure:
    reason = f"{scale.suffix} has {len(scale.values)} value(s), {why}"
    return LoadFailure(reason, RECALIBRATE, scale.layer)
