"""TensorRT-LLM's PyTorch backend, which runs an fp8 cache at scale 1.0.

Read from several undated public revisions, and never run. Cited files are under tensorrt_llm/.
"""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import other_cache_format, quantization_config
from kvcalib.checkpoint.formats.base import is_fp8_scheme
from kvcalib.checkpoint.names import ON_PROJECTION
from kvcalib.errors import OptionError
from kvcalib.findings import Finding, Severity
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from .audit import MEASURE_AT_ONE, RECALIBRATE
from .engine import Engine, Launch, model_argument
from .heads import check_heads
from .refusal import LoadFailure
from .versions import CHECK_LIVE

NAME = "trtllm"
_FLAGS = {None: None, "auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}  # commands/serve.py
# Taken to use the common attention module. No model's own file was read.
_FAMILIES = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "Gemma3",
    "Phi3",
    "GptOss",
    "DeepseekV3",
)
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


def predict(checkpoint: Checkpoint, launch: Launch) -> Prediction:
    _check_launch(checkpoint, launch)
    decoder, flag = checkpoint.decoder, _FLAGS[launch.kv_cache_dtype]
    declared = _declares_fp8(checkpoint)
    flag = flag or (None if declared else "fp8")
    fp8 = declared or flag == "fp8"  # _torch/pyexecutor/model_loader.py
    findings = [*_unmodelled(checkpoint, launch), *_check_config(checkpoint)]
    findings += [*_check_ranks(checkpoint, launch.tp), *_check_tensors(checkpoint)]
    loads = all(finding.code != "load-failure" for finding in findings)
    if loads and fp8:
        # _torch/modules/attention.py hands scales to the kernel only for an NVFP4 cache.
        message = "TensorRT-LLM runs an fp8 cache at scale 1.0, whatever the checkpoint holds."
        findings.append(_finding("scales-ignored", "warning", message, MEASURE_AT_ONE))
    command = ["trtllm-serve", model_argument(checkpoint)]
    command += ["--kv_cache_dtype", flag] if flag else []
    command += ["--tp_size", str(launch.tp)] if launch.tp > 1 else []
    return Prediction(
        engine=NAME,
        version=launch.version or "unpinned",
        loads=loads,
        kv_cache_dtype=CacheDtype.FP8_E4M3 if fp8 else CacheDtype(decoder.dtype),
        serve_command=shlex.join(command),
        layers=tuple(LayerScales(layer) for layer in decoder.attention if loads),
        backend="TRTLLM",
        basis="source",
        scale_route="ignored",
        reads_q_scale=False,
        # Its kernels were not read, so the worse case is taken.
        fp8_query_in_prefill=fp8,
        fp8_query_in_decode=fp8,
        findings=tuple(findings),
    )


def side_files(checkpoint: Checkpoint, scales: Sequence[LayerScales]) -> dict[str, Json]:
    """The side file is read before a KV-only compressed-tensors config, which would be refused."""
    inline = _inline(checkpoint)
    if inline.get("quant_method") != "compressed-tensors" or _quantises_weights(inline):
        return {}
    settings = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    return {filenames.SIDE_CONFIG: {"producer": {"name": "kvcalib"}, "quantization": settings}}


def _check_launch(checkpoint: Checkpoint, launch: Launch) -> None:
    if launch.kv_cache_dtype not in _FLAGS:
        raise OptionError(
            f"--kv-cache-dtype {launch.kv_cache_dtype} is not a TensorRT-LLM cache that kvcalib "
            "can judge.",
            "Use auto or fp8.",
        )
    if launch.kv_cache_dtype == "auto" and (other := other_cache_format(checkpoint)):
        raise OptionError(
            f"With auto, this checkpoint asks for a {other} cache, which kvcalib cannot judge.",
            "Use --kv-cache-dtype fp8.",
        )
    if (launch.backend or "trtllm").lower() != "trtllm":
        raise OptionError(
            f"--backend {launch.backend} is not modelled for TensorRT-LLM.", "Use TRTLLM."
        )


def _unmodelled(checkpoint: Checkpoint, launch: Launch) -> Iterator[Finding]:
    if launch.version:
        message = f"The TensorRT-LLM model is tied to no release, so not to {launch.version}."
        yield _finding("unmodelled-version", "warning", message, CHECK_LIVE)
    architecture = checkpoint.decoder.architecture
    if not architecture.startswith(_FAMILIES):
        message = f"Whether TensorRT-LLM can serve {architecture or 'this model'} is not modelled."
        yield _finding("unmodelled-architecture", "warning", message, CHECK_LIVE)


def _check_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    """_torch/model_config.py, and before it llmapi/llm_utils.py: _update_from_hf_quant_config."""
    inline, side = _inline(checkpoint), checkpoint.side_config
    if side is None and not _is_modelopt(inline):
        yield from _check_inline(inline)
        if not inline and _quantises_weights(quantization_config(checkpoint.config) or {}):
            message = "TensorRT-LLM reads only a top-level quantization_config, and there is none."
            yield _finding("weights-mismatch", "error", message, "Move the block there.")
        return
    settings = _modelopt_settings(checkpoint)
    if settings is None:
        yield _failure("its ModelOpt config has no usable `quantization` object", _EXPORT)
        return
    if settings.get("kv_cache_deployment_supported") is False:
        message = "ModelOpt marks this mix of cache formats as not deployable."
        yield _finding("undeployable-cache", "error", message, "Export again with one format.")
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
        yield _finding("weights-mismatch", "error", message, "Remove or correct the stale one.")
    elif algo is None:
        message = (
            "This config has no quant_algo. TensorRT-LLM's model loader accepts that, but in the "
            'revisions read its LLM API stops first: "Pre-quantized checkpoint must have '
            'quant_algo".'
        )
        yield _finding("load-uncertain", "warning", message, _UNCONFIGURED)
    elif ["*"] in (settings.get("ignore"), settings.get("exclude_modules")):
        message = "Whether TensorRT-LLM loads a config that exempts every weight is not known."
        yield _finding("load-uncertain", "warning", message, _UNCONFIGURED)


def _check_inline(inline: Json) -> Iterator[Finding]:
    method = inline.get("quant_method")
    if method == "compressed-tensors":
        yield from _check_compressed_tensors(inline)
    elif method == "fp8" and inline.get("weight_block_size") != [128, 128]:
        message = "TensorRT-LLM is known to load `fp8` weights only in blocks of 128 by 128."
        yield _finding("load-uncertain", "warning", message, CHECK_LIVE)
    elif method not in (None, "fp8", "mxfp4", "mxfp8", "nvfp4"):
        yield _failure(f"it has no parser for quant_method {method}", _EXPORT)


def _check_compressed_tensors(inline: Json) -> Iterator[Finding]:
    if not _quantises_weights(inline):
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


def _check_ranks(checkpoint: Checkpoint, tp: int) -> Iterator[Finding]:
    """_torch/modules/attention.py: __init__."""
    try:
        check_heads(checkpoint.decoder, tp)
    except LoadFailure as failure:
        yield failure.finding(NAME)


def _check_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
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


def _declares_fp8(checkpoint: Checkpoint) -> bool:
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


def _finding(code: str, severity: Severity, message: str, fix: str) -> Finding:
    return Finding(code, severity, message, fix, NAME)


def _failure(reason: str, fix: str, layer: int | None = None) -> Finding:
    return LoadFailure(reason, fix, layer).finding(NAME)


ENGINE = Engine(NAME, predict, side_files)
