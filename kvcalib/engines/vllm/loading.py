"""The class that vLLM builds for a checkpoint, and the scales that its layers then hold."""

from collections.abc import Mapping
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.fixes import DEFAULT_CACHE
from kvcalib.engines.launch import Launch
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code
from kvcalib.prediction import Prediction
from kvcalib.scales import KINDS, LayerScales

from . import parameters
from .caveats import shadowing_files
from .quantization import Quantization
from .release import NAME, Architecture, Release
from .routing import route_scales
from .source import USUAL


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
    routed = {} if shadowed else route_scales(checkpoint, quantization, architecture)

    def loaded_scales(layer: int) -> LayerScales:
        tensors = routed.get(layer, [])
        if quantization.per_head:
            return parameters.per_head_scales(layer, tensors, quantization, decoder, tp)
        if quantization.parameters == "float32":
            return parameters.per_tensor_scales(layer, tensors)
        return parameters.model_dtype_scales(layer, tensors, model_dtype, caches[layer])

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
