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
from kvcalib.checkpoint.names import as_k
from kvcalib.engines.launch import Launch
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import DEFAULT_CACHE, RECALIBRATE, Code, kvcalib_command
from kvcalib.prediction import Prediction
from kvcalib.scales import KINDS, LayerScales

from .caveats import shadowing_files
from .quantization import Quantization
from .release import NAME, Architecture, Place, Release, Setup
from .source import USUAL

Routed = Sequence[tuple[str, StoredScale]]
# vLLM renames a scale by the name of its attention module. A class that has each:
_LOADS_LIKE = {
    "self_attn": "LlamaForCausalLM",
    "mixer": "LlamaForCausalLM",
    "attn": "GPT2LMHeadModel",
    "attention": "GPTNeoXForCausalLM",
}
_DROPS_SCALES = "DeepseekV3ForCausalLM"


def architecture_of(release: Release, checkpoint: Checkpoint, launch: Launch) -> Architecture:
    """What the survey did not see is taken from a common class or, with MLA, from DeepSeek's."""
    decoder, unknown = checkpoint.decoder, replace(USUAL, traits=frozenset({"hybrid"}))
    is_own = launch.values_of("--model-impl") != ("transformers",)
    classes = release.architectures if is_own else release.transformers_backend
    architecture = classes.get(decoder.architecture, unknown)
    leaf = next(iter(decoder.attention.values()), "self_attn").rpartition(".")[2]
    like = _LOADS_LIKE.get(leaf, _LOADS_LIKE["attention"])
    if is_own and (decoder.is_mla or architecture.backend) and not architecture.outcomes:
        like = _DROPS_SCALES
    return replace(architecture, borrowed=release.architectures[like].outcomes)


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
        setup, name = _as_surveyed(scale, decoder, quantization, architecture)
        outcome = architecture.outcome(setup, name)
        # Each `Place` was surveyed under one name only, so an odd name may still stop it there.
        if "stops" in (outcome, architecture.outcome(setup, as_k(scale.suffix))):
            raise _unexpected(scale, name, quantization, architecture)
        if outcome == "holds":
            routed[scale.layer].append((parameter_of(scale.role), scale))
    return routed


def parameter_of(role: str) -> str:
    """One scale for both K and V is loaded as K's."""
    return "k_scale" if role == "kv" else f"{role}_scale"


def is_surveyed(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> bool:
    """Whether the real loader was given every name that this checkpoint has."""
    decoder = checkpoint.decoder
    scales = (scale for scale in checkpoint.scales if not decoder.is_draft(scale))
    asked = {_as_surveyed(scale, decoder, quantization, architecture) for scale in scales}
    if not architecture.read and any(name is Place.OTHER_PREFIX for _, name in asked):
        return False  # the class may know that prefix
    return all(name in architecture.outcomes.get(setup, ()) for setup, name in asked)


def _as_surveyed(
    scale: StoredScale, decoder: Decoder, quantization: Quantization, architecture: Architecture
) -> tuple[str, str]:
    """The config and the name under which the survey asked about this scale."""
    setup = quantization.method or Setup.NO_CONFIG
    if quantization.method and not quantization.has_parameters(scale.module):
        setup = Setup.EXCLUDED if quantization.method == "quark" else Setup.WEIGHTS_ONLY
    if scale.module == decoder.attention.get(scale.layer):
        return setup, as_k(scale.suffix)
    stem, _, leaf = scale.module.rpartition(f".{scale.layer}.")
    stems = {m.rpartition(f".{layer}.")[0] for layer, m in decoder.attention.items()}
    if stem not in (*stems, *architecture.prefixes):
        return setup, Place.OTHER_PREFIX
    if scale.layer >= decoder.num_layers:
        return setup, Place.OTHER_LAYER
    if leaf != decoder.attention.get(scale.layer, "").rpartition(".")[2]:
        return setup, Place.OTHER_MODULE
    return setup, as_k(scale.suffix)


def _in_loading_order(checkpoint: Checkpoint) -> list[StoredScale]:
    """model_loader/weight_utils.py: safetensors_weights_iterator, _natural_sort_key."""

    def order(scale: StoredScale) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", scale.file)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], scale.tensor.name

    listed = set(checkpoint.listed)
    return sorted((scale for scale in checkpoint.scales if scale.file in listed), key=order)


def _unexpected(
    scale: StoredScale, name: str, quantization: Quantization, architecture: Architecture
) -> LoadFailure:
    usual = architecture.outcome("compressed-tensors", "k_scale")
    if usual == "stops" and not architecture.takes_scales(quantization.method):
        verify = kvcalib_command("verify", on="SOURCE")
        fix = f"Serve it without scales. {verify} measures whether 1.0 is safe."
        return LoadFailure("its class for this model has no place for KV scales", fix)
    if isinstance(name, Place):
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
