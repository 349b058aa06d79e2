"""AMD Quark: a global scheme, which patterns of module names override."""

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quantization_config

from .scheme import (
    MXFP4,
    MXFP8,
    PER_CHANNEL,
    PER_TENSOR,
    Inputs,
    SchemeLookup,
    WeightScheme,
    matcher,
    setting,
    unsupported,
)

_TILES = {"per_tensor": PER_TENSOR, "per_channel": PER_CHANNEL}
_MICROSCALED = {"fp4": MXFP4, "fp8_e4m3": MXFP8}


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    block = quantization_config(checkpoint.config) or {}
    excluded = matcher(setting(block, "exclude", list))
    layers = setting(block, "layer_quant_config", dict)
    overrides = [(matcher([name]), setting(layers, name, dict)) for name in layers]
    by_type = setting(setting(block, "layer_type_quant_config", dict), "Linear", dict)
    default = by_type or setting(block, "global_quant_config", dict)

    def scheme(module: str) -> WeightScheme | None:
        entry = next((entry for matches, entry in overrides if matches(module)), default)
        return None if excluded(module) or not entry.get("weight") else _scheme(entry)

    return scheme


def _scheme(entry: Json) -> WeightScheme:
    weight, inputs = entry["weight"], entry.get("input_tensors")
    parts = [weight, inputs] if inputs else [weight]
    if not all(isinstance(part, dict) for part in parts):
        raise unsupported("Quark weights that are quantised in several stages")
    if scheme := _microscaled(weight):
        if inputs and _microscaled(inputs) is not scheme:  # vLLM does round those
            raise unsupported(f"Quark's {scheme.element} weights with {inputs.get('dtype')} inputs")
        return scheme
    for part in parts:
        if part.get("dtype") != "fp8_e4m3" or str(part.get("qscheme")) not in _TILES:
            raise unsupported(f"Quark's {part.get('dtype')} {part.get('qscheme')} quantisation")
    if not inputs:
        return WeightScheme("fp8", _TILES[weight["qscheme"]])
    static = not inputs.get("is_dynamic")
    if static and inputs["qscheme"] != "per_tensor":
        raise unsupported("Quark's static per-channel activations")
    return WeightScheme("fp8", _TILES[weight["qscheme"]], Inputs("fp8", static))


def _microscaled(part: Json) -> WeightScheme | None:
    scales = part.get("qscheme"), part.get("group_size"), part.get("scale_format")
    return _MICROSCALED.get(str(part.get("dtype"))) if scales == ("per_group", 32, "e8m0") else None
