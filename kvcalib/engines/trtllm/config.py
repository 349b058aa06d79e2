"""How TensorRT-LLM reads a checkpoint's quantisation config, and what it refuses there."""

from collections.abc import Iterator
from typing import Any

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import is_fp8_scheme, quantization_config
from kvcalib.checkpoint.names import ON_PROJECTION
from kvcalib.engines.fixes import CHECK_LIVE, RECALIBRATE
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import Code, Finding

NAME = "trtllm"
# update_quant_config_from_compressed_tensors: weight bits, type and strategy; input strategy.
_WEIGHT_SCHEMES = (
    (8, "float", "channel", "token"),
    (8, "float", "block", "group"),
    (4, "float", "tensor_group", "tensor_group"),
    (4, "float", "group", None),
)
_EXPORT = "Export the weights with ModelOpt, or serve the unquantised model."
_UNCONFIGURED = (
    "TensorRT-LLM uses no fp8 scales, so the unquantised model, with no quantisation config and "
    "--kv_cache_dtype fp8, serves the same answers."
)


def check_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    """_torch/model_config.py, and before it llmapi/llm_utils.py: _update_from_hf_quant_config."""
    inline, side = inline_config(checkpoint), checkpoint.side_config
    if side is None and not _is_modelopt(inline):
        yield from _check_inline(inline)
        if not inline and quantises_weights(quantization_config(checkpoint.config) or {}):
            message = "TensorRT-LLM reads only a top-level quantization_config, and there is none."
            yield Code.WEIGHTS_MISMATCH.finding(message, "Move the block there.", NAME)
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
        hidden = algo is None and quantises_weights(inline)
    if hidden:
        message = (
            f"{filenames.SIDE_CONFIG} gives the weights' format as {algo or 'unquantised'}, and "
            "config.json gives another; TensorRT-LLM follows the former."
        )
        yield Code.WEIGHTS_MISMATCH.finding(message, "Remove or correct the stale one.", NAME)
    elif algo is None:
        message = (
            "This config has no quant_algo. TensorRT-LLM's model loader accepts that, but in the "
            'revisions read its LLM API stops first: "Pre-quantized checkpoint must have '
            'quant_algo".'
        )
        yield Code.LOAD_UNCERTAIN.finding(message, _UNCONFIGURED, NAME)
    elif ["*"] in (settings.get("ignore"), settings.get("exclude_modules")):
        message = "Whether TensorRT-LLM loads a config that exempts every weight is not known."
        yield Code.LOAD_UNCERTAIN.finding(message, _UNCONFIGURED, NAME)


def _check_inline(inline: Json) -> Iterator[Finding]:
    method = inline.get("quant_method")
    if method == "compressed-tensors":
        yield from _check_compressed_tensors(inline)
    elif method == "fp8" and inline.get("weight_block_size") != [128, 128]:
        message = "TensorRT-LLM is known to load `fp8` weights only in blocks of 128 by 128."
        yield Code.LOAD_UNCERTAIN.finding(message, CHECK_LIVE, NAME)
    elif method not in (None, "fp8", "mxfp4", "mxfp8", "nvfp4"):
        yield _failure(f"it has no parser for quant_method {method}", _EXPORT)


def _check_compressed_tensors(inline: Json) -> Iterator[Finding]:
    if not quantises_weights(inline):
        fix = f"Run `kvcalib apply --engine trtllm`, which adds {filenames.SIDE_CONFIG}."
        yield _failure("it refuses a compressed-tensors config without weight groups", fix)
        return
    groups = _object(inline.get("config_groups"))
    group = _object(groups.get("group_0", next(iter(groups.values())) if len(groups) == 1 else {}))
    weights, inputs = _object(group.get("weights")), _object(group.get("input_activations"))
    found = (
        *(weights.get(key) for key in ("num_bits", "type", "strategy")),
        inputs.get("strategy"),
    )
    if found not in _WEIGHT_SCHEMES:
        reason = "of compressed-tensors weights it takes fp8 by channel or block, NVFP4 and MXFP4"
        yield _failure(reason, _EXPORT)
    elif (scheme := inline.get("kv_cache_scheme")) is not None and not is_fp8_scheme(scheme):
        yield _failure("kv_cache_scheme must be 8-bit float", RECALIBRATE)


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
    inline = inline_config(checkpoint)
    if checkpoint.side_config is not None or _is_modelopt(inline):
        return (_modelopt_settings(checkpoint) or {}).get("kv_cache_quant_algo") == "FP8"
    known = inline.get("quant_method") == "compressed-tensors"
    return known and is_fp8_scheme(inline.get("kv_cache_scheme"))


def _modelopt_settings(checkpoint: Checkpoint) -> Json | None:
    side, inline = checkpoint.side_config, inline_config(checkpoint)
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


def quantises_weights(inline: Json) -> bool:
    if inline.get("quant_method") != "compressed-tensors":
        return inline.get("quant_method") is not None
    groups = _object(inline.get("config_groups")).values()
    return any(_object(group).get("weights") for group in groups)


def inline_config(checkpoint: Checkpoint) -> Json:
    """Neither `compression_config` nor a block under `text_config` is read."""
    return _object(checkpoint.config.get("quantization_config"))


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _failure(reason: str, fix: str, layer: int | None = None) -> Finding:
    return LoadFailure(reason, fix, layer).finding(NAME)
