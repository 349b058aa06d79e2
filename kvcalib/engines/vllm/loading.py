"""vLLM's loader: the class that it builds, where each stored scale goes, and what layers hold."""

import math
import re
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import Launch
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import DEFAULT_CACHE, RECALIBRATE, Code, kvcalib_command
from kvcalib.prediction import Prediction
from kvcalib.scales import KINDS, LayerScales

from .caveats import shadowing_files
from .quantization import Quantization
from .release import NAME, Architecture, Release
from .source import RENAMES, USUAL

_PARAMETER = re.compile(r"attn\.([qkv]_scale|[qkv]_zero_point|prob_scale)")
_USUAL_NAME = re.compile(r"(attn\.)?[qkv]_(scale|zero_point)")
Routed = Sequence[tuple[str, StoredScale]]


def architecture_of(release: Release, checkpoint: Checkpoint, launch: Launch) -> Architecture:
    """An unknown class is taken to load as most do or, with MLA, as DeepSeek's does."""
    decoder, unknown = checkpoint.decoder, replace(USUAL, traits=frozenset({"hybrid"}))
    if launch.values_of("--model-impl") == ("transformers",):
        return release.transformers_backend.get(decoder.architecture, unknown)
    guess = replace(unknown, loader="drops") if decoder.is_mla else unknown
    return release.architectures.get(decoder.architecture, guess)


def load_scales(
    checkpoint: Checkpoint,
    architecture: Architecture,
    quantization: Quantization,
    tp: int,
    model_dtype: CacheDtype,
    caches: Mapping[int, CacheDtype],
) -> tuple[LayerScales, ...]:
    """For every layer in `caches`, which gives each one's dtype."""
    decoder = checkpoint.decoder
    if CacheDtype.FP8_E5M2 in caches.values() and quantization.refuses_e5m2(decoder):
        raise LoadFailure("it refuses an e5m2 cache for a checkpoint of this format", DEFAULT_CACHE)
    shadowed = shadowing_files(checkpoint)
    routed = {} if shadowed else _route_scales(checkpoint, quantization, architecture)

    def loaded_scales(layer: int) -> LayerScales:
        tensors = routed.get(layer, [])
        if quantization.per_head:
            return _per_head_scales(layer, tensors, quantization, decoder, tp)
        if quantization.parameters == "float32":
            return _per_tensor_scales(layer, tensors)
        return _model_dtype_scales(layer, tensors, model_dtype, caches[layer])

    return tuple(map(loaded_scales, caches))


def on_rocm(release: Release, quantization: Quantization, prediction: Prediction) -> Prediction:
    """An MI300X's fp8 ends at half of e4m3's range, so a loader has to double each scale."""
    stored = [{v for kind in KINDS for v in s.of(kind)} != {1.0} for s in prediction.layers]
    # compressed_tensors.py doubles them only under a kv_cache_scheme.
    declared = quantization.parameters != "float32" or quantization.has_scheme
    if quantization.method in release.doubles_on_rocm and declared:
        pairs = zip(prediction.layers, stored, strict=True)
        doubled = tuple(scales.times(2) if own else scales for scales, own in pairs)
        return replace(prediction, layers=doubled, fnuz=True)
    message = (
        "An MI300X's fp8 has half of e4m3's range, and vLLM does not double these scales for it: "
        "values clip at half of what was calibrated for."
    )
    fix = "Calibrate with twice the `--headroom`. The measured check runs with the halved range."
    halved = [Code.RANGE_HALVED.finding(message, fix, NAME)] * any(stored)
    return replace(prediction, findings=(*prediction.findings, *halved), fnuz=True)


def _route_scales(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> dict[int, list[tuple[str, StoredScale]]]:
    """For each layer, the tensors that load and their parameters. Later ones overwrite earlier."""
    decoder = checkpoint.decoder
    routed: dict[int, list[tuple[str, StoredScale]]] = {layer: [] for layer in decoder.attention}
    for scale in _in_loading_order(checkpoint):
        is_draft = scale.module in decoder.draft or scale.module.startswith("mtp.")
        if is_draft and architecture.skips_draft:
            continue
        known = _is_attention(scale, decoder, architecture)
        outcome = architecture.outcome(quantization.method, scale.suffix)
        if outcome and known and quantization.has_parameters(scale.module):
            parameter = f"{scale.role}_scale" if outcome == "holds" else None
            is_dropped = outcome == "drops"
        else:
            suffix = _renamed(scale, quantization)
            loadable = known and architecture.takes_scales(quantization.method)
            parameter = _parameter(suffix, scale, quantization) if loadable else None
            is_dropped = _is_dropped(suffix, scale, known, quantization, architecture)
        if parameter:
            routed[scale.layer].append((parameter, scale))
        elif not is_dropped:
            raise _unexpected(scale, known, quantization, architecture)
    return routed


def is_surveyed(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> bool:
    """Whether the real loader was given every name that this checkpoint has."""
    decoder = checkpoint.decoder
    return all(
        _is_attention(scale, decoder, architecture)
        and architecture.outcome(quantization.method, scale.suffix)
        for scale in checkpoint.scales
        if not decoder.is_draft(scale)
    )


def _in_loading_order(checkpoint: Checkpoint) -> list[StoredScale]:
    """model_loader/weight_utils.py: safetensors_weights_iterator, _natural_sort_key."""

    def order(scale: StoredScale) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", scale.file)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], scale.tensor.name

    listed = set(checkpoint.listed)
    return sorted((scale for scale in checkpoint.scales if scale.file in listed), key=order)


def _renamed(scale: StoredScale, quantization: Quantization) -> str:
    if quantization.method is None:
        return scale.suffix
    leaf = scale.module.rpartition(".")[2]
    for rule in RENAMES:
        applies = not rule.modules or leaf in rule.modules
        applies &= not rule.methods or quantization.method in rule.methods
        if applies and (match := re.fullmatch(rule.pattern, scale.suffix)):
            return match.expand(rule.parameter)
    # The general rule takes a name that ends in `.attn.k_scale` to be renamed already.
    if leaf != "attn" and re.fullmatch(r"[qkv]_(scale|zero_point)", scale.suffix):
        return f"attn.{scale.suffix}"
    return scale.suffix


def _is_attention(scale: StoredScale, decoder: Decoder, architecture: Architecture) -> bool:
    module = decoder.attention.get(scale.layer)
    if module is None:
        return False
    tail = f".{scale.layer}.{module.rpartition('.')[2]}"
    return scale.module in (module, *(prefix + tail for prefix in architecture.prefixes))


def _parameter(suffix: str, scale: StoredScale, quantization: Quantization) -> str | None:
    match = _PARAMETER.fullmatch(suffix)
    if match is None or not quantization.has_parameters(scale.module):
        return None
    absent = "prob_scale" if quantization.parameters == "float32" else "zero_point"
    return None if match[1].endswith(absent) else match[1]


def _is_dropped(
    suffix: str,
    scale: StoredScale,
    known: bool,
    quantization: Quantization,
    architecture: Architecture,
) -> bool:
    """Whether a scale with no parameter is dropped, rather than raised on.

    models/utils.py: AutoWeightsLoader ignores an unexpected name only by its last part. It passes
    everything under `model.` to the class's own loader, if there is one.
    """
    own_loader = known or scale.module.startswith("model.")
    if architecture.loader == "skips":
        return own_loader and not re.search(r"[qkv]_proj", suffix)
    if architecture.loader == "drops":  # model_loader/weight_utils.py: maybe_remap_kv_scale_name
        return own_loader and not suffix.endswith(("output_scale", "prob_scale"))
    if architecture.loader == "strict" or quantization.method is None:
        return False
    return known and bool(_USUAL_NAME.fullmatch(suffix))


def _unexpected(
    scale: StoredScale, known: bool, quantization: Quantization, architecture: Architecture
) -> LoadFailure:
    if architecture.loader != "drops" and not architecture.takes_scales(quantization.method):
        verify = kvcalib_command("verify", on="SOURCE")
        fix = f"Serve it without scales. {verify} measures whether 1.0 is safe."
        return LoadFailure("its class for this model has no place for KV scales", fix)
    if not known:
        return LoadFailure(f"{scale.tensor.name} belongs to none of its attention layers")
    if quantization.method is None:
        return LoadFailure("it finds no quantisation config, so the scales have no parameters")
    return LoadFailure(
        f"with {quantization.method} it has no parameter for {scale.suffix}", layer=scale.layer
    )


def _model_dtype_scales(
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


def _per_tensor_scales(layer: int, routed: Routed) -> LayerScales:
    """compressed_tensors.py: CompressedTensorsKVCacheMethod. It checks only Q's sign."""
    loaded = {parameter: _single(scale, CacheDtype.FLOAT32) for parameter, scale in routed}
    q, k, v = (loaded.get(f"{kind}_scale", 1.0) for kind in "qkv")
    return LayerScales(layer, (k,), (v,), (q if q > 0 else 1.0,))


def _per_head_scales(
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
