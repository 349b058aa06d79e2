"""How TensorRT-LLM reads a checkpoint's quantisation config, and what it refuses there."""

from collections.abc import Iterator
from typing import Any

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import is_fp8_scheme, quantization_config
from kvcalib.checkpoint.formats.compressed_tensors import is_kv_only
from kvcalib.checkpoint.names import ON_PROJECTION
from kvcalib.engines.guesses import doubt
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import RECALIBRATE, Code, Finding, kvcalib_command

NAME = "trtllm"

# update_quant_config_from_compressed_tensors. Of the weights: bits, type, strategy and group size.
# Of the inputs: strategy and group size.
_WEIGHT_SCHEMES = (
    (8, "float", "channel", None, "token", None),
    (8, "float", "block", None, "group", 128),
    (4, "float", "tensor_group", 16, "tensor_group", 16),
    (4, "float", "group", 32, None, None),
)
# quantization/mode.py: QuantAlgo, as far as ModelOpt exports it. The loader translates fp8_pb_wo.
_WEIGHT_ALGOS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "fp8_pb_wo", "MXFP8", "NVFP4"),
    *("W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "W4A16_MXFP4", "MIXED_PRECISION"),
    *("W8A16", "W4A16", "W4A16_AWQ", "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL"),
)
_CACHE_ALGOS = (None, "none", "null", "", "FP8", "NVFP4", "INT8", "MIXED_PRECISION")
# Inline methods that take one value of a key, if they have that key.
_FIXED_SIZES = {"mxfp8": ("weight_block_size", [1, 32]), "nvfp4": ("group_size", 16)}
_EXPORT = "Export the weights with ModelOpt, or serve the unquantised model."
_UNQUANTISED = (
    "TensorRT-LLM uses no fp8 scales, so write none for it. "
    f"Run {kvcalib_command('verify', '--engine trtllm')} "
    "on the unquantised model, and serve that with the command that it prints."
)


def check_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    """_torch/model_config.py, and before it llmapi/llm_utils.py: _update_from_hf_quant_config."""
    inline, side = _inline(checkpoint), checkpoint.side_config
    if side is None and not _is_modelopt(inline):
        yield from _check_inline(checkpoint)
        if not inline and _quantises_weights(quantization_config(checkpoint.config) or {}):
            message = "TensorRT-LLM reads only a top-level quantization_config, and there is none."
            yield Code.WEIGHTS_MISMATCH.finding(message, "Move the block to the top level.", NAME)
        return
    settings = _modelopt_settings(checkpoint)
    if settings is None:
        yield _failure("its ModelOpt config has no usable `quantization` object", _EXPORT)
        return
    if settings.get("kv_cache_deployment_supported") is False:
        message = "ModelOpt marks this mix of cache formats as not deployable."
        yield Code.UNDEPLOYABLE_CACHE.finding(message, "Export again with one format.", NAME)
    algo = settings.get("quant_algo")
    if _is_modelopt(inline):
        hidden = (_settings(inline) or {}).get("quant_algo") != algo
    else:
        hidden = algo is None and _quantises_weights(inline)
    if hidden:
        message = (
            f"{filenames.SIDE_CONFIG} gives the weights' format as {algo or 'unquantised'}, and "
            "config.json gives another; TensorRT-LLM follows the former."
        )
        yield Code.WEIGHTS_MISMATCH.finding(message, "Remove or correct the stale one.", NAME)
    elif algo is None:
        yield _failure('it raises "Pre-quantized checkpoint must have quant_algo"', _UNQUANTISED)
    elif algo not in _WEIGHT_ALGOS:
        yield _failure(f"it is not known to take quant_algo {algo!r:.80}", _EXPORT)
    elif (cache := settings.get("kv_cache_quant_algo")) not in _CACHE_ALGOS:
        yield _failure(f"it does not know kv_cache_quant_algo {cache!r:.80}", RECALIBRATE)
    elif ["*"] in (settings.get("ignore"), settings.get("exclude_modules")):
        message = "Whether TensorRT-LLM loads a config that exempts every weight is not known."
        yield Code.LOAD_UNCERTAIN.finding(message, _UNQUANTISED, NAME)


def _check_inline(checkpoint: Checkpoint) -> Iterator[Finding]:
    inline = _inline(checkpoint)
    method = inline.get("quant_method")
    if method == "compressed-tensors":
        yield from _check_compressed_tensors(inline, weightless=is_kv_only(checkpoint))
    elif method == "fp8" and inline.get("weight_block_size") != [128, 128]:
        message = "TensorRT-LLM is known to load `fp8` weights only in blocks of 128 by 128."
        yield doubt(Code.LOAD_UNCERTAIN, NAME, message)
    elif method in ("mxfp8", "nvfp4"):
        key, size = _FIXED_SIZES[method]
        if inline.get(key, size) != size:
            yield _failure(f"it takes {method} weights only with {key} {size}", _EXPORT)
    elif method not in (None, "fp8", "mxfp4"):
        yield _failure(f"it has no parser for quant_method {method}", _EXPORT)


def _check_compressed_tensors(inline: Json, *, weightless: bool) -> Iterator[Finding]:
    """Recent revisions parse every group. Older ones read `group_0` alone."""
    groups = {name: _object(group) for name, group in _object(inline.get("config_groups")).items()}
    refused = [name for name, group in groups.items() if _scheme(group) not in _WEIGHT_SCHEMES]
    if weightless or not groups:
        yield _failure("it refuses a compressed-tensors config for the cache alone", _UNQUANTISED)
    elif refused:
        reason = (
            f"it refuses the group {refused[0]!r:.80}. Of compressed-tensors weights, it takes fp8 "
            "by channel or in blocks of 128, NVFP4 and MXFP4"
        )
        yield _failure(reason, _EXPORT)
    elif (scheme := inline.get("kv_cache_scheme")) is not None and not is_fp8_scheme(scheme):
        yield _failure("kv_cache_scheme must be 8-bit float", RECALIBRATE)
    elif len(groups) > 1 and not all(map(_targets_by_name, groups.values())):
        yield _failure("with several groups, it takes targets by name and not by class", _EXPORT)
    elif len(groups) > 1:
        message = "Only recent revisions of TensorRT-LLM read more than the first config group."
        yield doubt(Code.LOAD_UNCERTAIN, NAME, message)


def _scheme(group: Json) -> tuple[object, ...]:
    weights, inputs = _object(group.get("weights")), _object(group.get("input_activations"))
    of_weights = (weights.get(key) for key in ("num_bits", "type", "strategy", "group_size"))
    found = (*of_weights, inputs.get("strategy"), inputs.get("group_size"))
    return tuple(None if value == -1 else value for value in found)  # -1 also means no groups


def _targets_by_name(group: Json) -> bool:
    targets = group.get("targets") or ["Linear"]
    return isinstance(targets, list) and not any(str(target)[:1].isupper() for target in targets)


def check_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    """_torch/modules/linear.py: load_kv_scales. The fused QKV layer collects the projections'
    scales beside ModelOpt's quantised weights, though an fp8 cache never uses them."""
    if (_modelopt_settings(checkpoint) or {}).get("quant_algo") not in ("FP8", "NVFP4"):
        return
    sizes = {(scale.module, scale.suffix): len(scale.values) for scale in checkpoint.scales}
    for layer, module in checkpoint.decoder.attention.items():
        k, v = sizes.get((module, ON_PROJECTION["k"])), sizes.get((module, ON_PROJECTION["v"]))
        if {k, v} - {None, 1}:
            yield _failure("a scale on a projection must be one number", RECALIBRATE, layer)
        elif k and not v:
            yield _failure("k_proj.k_scale has no v_proj.v_scale beside it", RECALIBRATE, layer)


def declares_fp8(checkpoint: Checkpoint) -> bool:
    inline = _inline(checkpoint)
    if checkpoint.side_config is not None or _is_modelopt(inline):
        return (_modelopt_settings(checkpoint) or {}).get("kv_cache_quant_algo") == "FP8"
    known = inline.get("quant_method") == "compressed-tensors"
    return known and is_fp8_scheme(inline.get("kv_cache_scheme"))


def _modelopt_settings(checkpoint: Checkpoint) -> Json | None:
    side, inline = checkpoint.side_config, _inline(checkpoint)
    return _settings(inline if side is None and _is_modelopt(inline) else side or {})


def _settings(document: Json) -> Json | None:
    """read_modelopt_quant_config: the nested and the flat form, as one."""
    if "quantization" in document:
        return nested if isinstance(nested := document["quantization"], dict) else None
    if not _is_modelopt(document):
        return None
    scheme = document.get("kv_cache_scheme")
    fp8 = is_fp8_scheme(scheme) or str(scheme).upper() == "FP8"
    return document | {"kv_cache_quant_algo": "FP8"} if fp8 else document


def _is_modelopt(document: Json) -> bool:
    named = str(document.get("quant_method")).lower().startswith("modelopt")
    return named or _object(document.get("producer")).get("name") == "modelopt"


def _quantises_weights(inline: Json) -> bool:
    if inline.get("quant_method") != "compressed-tensors":
        return inline.get("quant_method") is not None
    groups = _object(inline.get("config_groups")).values()
    return any(_object(group).get("weights") for group in groups)


def _inline(checkpoint: Checkpoint) -> Json:
    """Neither `compression_config` nor a block under `text_config` is read."""
    return _object(checkpoint.config.get("quantization_config"))


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _failure(reason: str, fix: str, layer: int | None = None) -> Finding:
    return LoadFailure(reason, fix, layer).finding(NAME)
