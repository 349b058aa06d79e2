"""From the checkpoint's scale tensors to the two numbers that each attention layer keeps."""

import math

from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import RECALIBRATE
from kvcalib.scales import LayerScales

from .release import OTHER_NAME, Loader

_UNSET = -1.0  # layers/quantization/kv_cache.py: create_weights


def load_tensors(
    checkpoint: Checkpoint, loader: Loader, has_parameters: bool
) -> tuple[LayerScales, ...]:
    decoder = checkpoint.decoder
    listed = set(checkpoint.listed)  # model_loader/weight_utils.py: filter_duplicate_*
    loaded: dict[tuple[int, str], float] = {}
    for scale in sorted(checkpoint.scales, key=lambda scale: (scale.file, scale.tensor.name)):
        if scale.file not in listed or decoder.is_draft(scale):
            continue
        name = _name(scale, decoder.attention.get(scale.layer, ""))
        if (outcome := loader.outcome(name, has_parameters)) == "holds":
            loaded[scale.layer, "v" if scale.role == "v" else "k"] = _single(scale)
        elif outcome == "stops" and not ("forgives-one" in loader.traits and _is_one(scale)):
            reason = f"its loader for {decoder.architecture} has no place for {scale.suffix}"
            raise LoadFailure(reason, layer=scale.layer)
    return tuple(
        _after_loading(layer, loaded.get((layer, "k"), _UNSET), loaded.get((layer, "v"), _UNSET))
        for layer in decoder.attention
    )


def _name(scale: StoredScale, attention: str) -> str:
    """Only under the prefix of the layer's weights is a scale known to be found. GPT-2's
    `transformer.` is optional (models/gpt2.py)."""
    if scale.module.removeprefix("transformer.") != attention.removeprefix("transformer."):
        return OTHER_NAME
    return scale.suffix


def _is_one(scale: StoredScale) -> bool:
    """models/qwen3_next.py: load_weights."""
    named = scale.suffix.endswith("_scale")
    return named and len(scale.values) == 1 and math.isclose(scale.values[0], 1, abs_tol=1e-6)


def _single(scale: StoredScale) -> float:
    """model_loader/weight_utils.py: default_weight_loader."""
    if len(scale.values) != 1:
        reason = f"{scale.suffix} has {len(scale.values)} values, and it takes one"
        raise LoadFailure(reason, RECALIBRATE, scale.layer)
    return scale.values[0]


def _after_loading(layer: int, k: float, v: float) -> LayerScales:
    """layers/quantization/kv_cache.py: process_weights_after_loading."""
    if k <= 0 and v <= 0:
        return LayerScales(layer)
    if not k > 0:
        raise LoadFailure("this layer gets no positive k_scale", RECALIBRATE, layer)
    return LayerScales(layer, (k,), (v if v > 0 else k,))
