"""Which quantisation class SGLang picks for a config, and what that class gives attention."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quantization_config
from kvcalib.checkpoint.formats.base import is_fp8_scheme
from kvcalib.checkpoint.formats.compressed_tensors import is_kv_only
from kvcalib.checkpoint.names import PACKED
from kvcalib.engines.config_groups import ACTIVATION_FORMATS, check_scheme, matches, patterns
from kvcalib.engines.startup import LoadFailure, json_object
from kvcalib.findings import CORRECT, REPAIR

from .release import Release, loader_of

_MARLIN_GROUPS = (-1, 32, 64, 128)  # layers/quantization/marlin_utils.py
# utils.py: is_activation_quantization_format
_READS_INPUTS = (*ACTIVATION_FORMATS, "mxfp4-pack-quantized", "pack-quantized", "mxfp8-quantized")
_LINEAR = re.compile(r"(.*\.(?:\w+_proj|c_attn|c_fc))\.weight(?:_packed)?")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_LINEAR_CLASS = "RowParallelLinear"


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    has_parameters: bool = False  # attention gets k_scale and v_scale
    auto_is_fp8: bool = False  # what `--kv-cache-dtype auto` gives
    weights_only: bool = False  # no config of this method gives attention any scale
    refused_scheme: bool = False  # a cache scheme is declared, and SGLang disregards it
    ignores_all: bool = False  # the config exempts every weight from quantisation
    fp8_scales: tuple[str, ...] = ()  # the parameters that a module with fp8 weights gets
    int8_inputs: bool = False


def read_quantization(release: Release, checkpoint: Checkpoint) -> Quantization:
    """configs/model_config.py: _parse_quant_hf_config, _verify_quantization."""
    if (top := checkpoint.config.get("quantization_config")) is not None:
        json_object(top, "quantization_config")
    nested = "flat-config" not in loader_of(checkpoint.decoder.architecture).traits
    config = checkpoint.config if nested else checkpoint.config | {"text_config": None}
    block, side = quantization_config(config), checkpoint.side_config
    if block is None:
        method = _modelopt_method(side or {})
        return _modelopt(method, side) if side and method else Quantization()
    if block.get("quant_method", "modelopt") == "modelopt" and (method := _modelopt_method(block)):
        block = block | {"quant_method": method, "quant_algo": _unwrapped(block)["quant_algo"]}
    if not isinstance(block.get("quant_algo", ""), str) or block.get("quant_method") == "modelopt":
        raise LoadFailure(f"it has no ModelOpt loader for quant_algo {block.get('quant_algo')}")
    method = str(block.get("quant_method", "")).lower()
    if method == "compressed-tensors":
        check_groups(checkpoint, block)
        found = _compressed_tensors(block)
        return replace(found, fp8_scales=("weight_scale",), int8_inputs=_has_int8_inputs(block))
    if method == "fp8":
        return _fp8(block)
    if method == "mxfp8" and "quant_algo" not in block:
        return replace(_fp8(block), method=method, fp8_scales=())
    if method == "quark":
        return _quark(block)
    if method in ("awq", "gptq"):
        return _integer_weights(method, block, checkpoint.decoder.dtype)
    if method in ("modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "mxfp8"):
        # model_loader/weight_utils.py: _get_quant_config. Only this case looks at both files.
        declared = {"kv_cache_quant_algo", "kv_cache_scheme"} & block.keys()
        incomplete = method == "modelopt_mixed" and not (declared and "quantized_layers" in block)
        return _modelopt(method, side if side and incomplete else block)
    if method in release.methods_without_scales:
        return Quantization(method, weights_only=True)
    raise LoadFailure(f"quant_method {method!r} is not one that it is known to load", CORRECT)


def _compressed_tensors(block: Json) -> Quantization:
    """layers/quantization/compressed_tensors/compressed_tensors.py."""
    if block.get("kv_cache_scheme") is None:
        return Quantization("compressed-tensors")
    scheme = json_object(block["kv_cache_scheme"], "kv_cache_scheme")
    static = scheme.get("symmetric", True) and not scheme.get("dynamic")
    accepted = bool(static) and is_fp8_scheme(scheme) and scheme.get("strategy") == "tensor"
    return Quantization("compressed-tensors", accepted, accepted, refused_scheme=not accepted)


def _has_int8_inputs(block: Json) -> bool:
    """For a block that has passed `check_groups`."""
    groups = block.get("config_groups", {}).values()
    inputs = (group.get("input_activations") for group in groups)
    return any(
        type(own) is dict and (own.get("type", "int"), own.get("num_bits", 8)) == ("int", 8)
        for own in inputs
    )


def _fp8(block: Json) -> Quantization:
    """layers/quantization/fp8.py: Fp8Config, which does not read kv_cache_scheme."""
    in_blocks = block.get("weight_block_size") is not None
    schemes = ("dynamic",) if in_blocks else ("static", "dynamic")
    if block.get("activation_scheme") not in schemes:
        raise LoadFailure(f"activation_scheme must be {' or '.join(schemes)}", CORRECT)
    inputs = ("input_scale",) if block["activation_scheme"] == "static" else ()
    scales = ("weight_scale_inv" if in_blocks else "weight_scale", *inputs)
    return Quantization("fp8", True, _is_fp8(block.get("kv_cache_quant_algo")), fp8_scales=scales)


def _quark(block: Json) -> Quantization:
    """layers/quantization/quark/quark.py: from_config, QuarkKVCacheMethod."""
    group = json_object(block.get("export"), "export").get("kv_cache_group")
    if not isinstance(group, list):
        raise LoadFailure("export.kv_cache_group must be a list", CORRECT)
    if group:
        layers = json_object(block.get("layer_quant_config"), "layer_quant_config")
        first, *rest = (
            json_object(layers.get(str(n)), f"layer_quant_config[{n!r}]") for n in group
        )
        cache = json_object(first.get("output_tensors"), "the cache's output_tensors")
        if any(other != first for other in rest):
            raise LoadFailure("the entries of kv_cache_group are quantised differently", CORRECT)
        if (cache.get("dtype"), cache.get("qscheme")) != ("fp8_e4m3", "per_tensor"):
            raise LoadFailure("a Quark cache must be fp8_e4m3 and per_tensor", CORRECT)
    return Quantization("quark", has_parameters=True, fp8_scales=("weight_scale",))


def _integer_weights(method: str, block: Json, dtype: str) -> Quantization:
    """layers/quantization/awq/awq.py and gptq/gptq.py: is_*_marlin_compatible."""
    marlin = block.get("bits") in (4, 8) and block.get("group_size") in _MARLIN_GROUPS
    if method == "gptq" and not (marlin and block.get("sym") and block.get("desc_act") is not None):
        reason = "on CUDA it runs only symmetric 4- and 8-bit GPTQ with group_size and desc_act set"
        raise LoadFailure(reason, CORRECT)
    if method == "awq" and dtype == "bfloat16" and not (marlin and block.get("zero_point")):
        raise LoadFailure("its AWQ kernel for this config takes float16 only", CORRECT)
    return Quantization(method, weights_only=True)


def _modelopt_method(document: Json) -> str | None:
    """configs/model_config.py: _parse_modelopt_quant_config."""
    settings = _unwrapped(document)
    algo = settings.get("quant_algo") or ""
    if not isinstance(algo, str):
        raise LoadFailure("quant_algo must be a string", CORRECT)
    if algo == "MIXED_PRECISION":
        layers = json_object(settings.get("quantized_layers") or {}, "quantized_layers").values()
        algos = {str(layer.get("quant_algo")).upper() for layer in layers if type(layer) is dict}
        return "modelopt_mixed" if algos & {"NVFP4", "W4A16_NVFP4"} else "w4afp8"
    return "modelopt_fp4" if "FP4" in algo else {"FP8": "modelopt_fp8", "MXFP8": "mxfp8"}.get(algo)


def _modelopt(method: str, document: Json) -> Quantization:
    """layers/quantization/modelopt_quant.py: each class's from_config, and _get_quant_method."""
    if method == "w4afp8":
        return Quantization(method, weights_only=True)
    settings, scheme = document, document.get("kv_cache_scheme")
    if document.get("quant_algo") is None:
        where = f"without a quant_algo, `quantization` (as in {filenames.SIDE_CONFIG})"
        settings, scheme = json_object(document.get("quantization"), where), None
    accepted = {
        "modelopt_fp8": ("FP8",),
        "modelopt_fp4": ("FP8", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"),
        "modelopt_mixed": ("MIXED_PRECISION",),
        "mxfp8": ("MXFP8",),
    }[method]
    if (algo := settings.get("quant_algo")) not in accepted:
        raise LoadFailure(f"it has no ModelOpt loader for quant_algo {algo}", CORRECT)
    cache = settings.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        other = None if method == "modelopt_fp8" else "auto"
        cache = "FP8" if is_fp8_scheme(scheme) else other
    elif isinstance(scheme, str) and method == "modelopt_fp4":
        cache = scheme.strip().upper().replace("FLOAT", "FP")
    has_parameters = bool(cache) or method in ("modelopt_fp4", "mxfp8")
    # A side file's MXFP8 is read as a request to quantise on the fly, whatever else it says.
    auto_is_fp8 = _is_fp8(cache) and (method != "mxfp8" or settings is document)
    ignored = settings.get("ignore" if settings is document else "exclude_modules")
    ignores_all = isinstance(ignored, list) and "*" in ignored
    refused = bool(scheme) and not has_parameters
    return Quantization(
        method,
        has_parameters,
        auto_is_fp8,
        refused_scheme=refused,
        ignores_all=ignores_all,
        fp8_scales=("weight_scale", "input_scale") if method == "modelopt_fp8" else (),
    )


def _unwrapped(document: Json) -> Json:
    settings = document.get("quantization", document)
    return settings if isinstance(settings, dict) else {}


def _is_fp8(algo: object) -> bool:
    """mem_cache/kv_cache_dtype.py: configure_kv_cache_dtype."""
    return isinstance(algo, str) and algo.upper() == "FP8"


def check_groups(checkpoint: Checkpoint, block: Json) -> None:
    """compressed_tensors/utils.py: find_matched_target raises for a linear layer that is neither
    targeted nor ignored."""
    targets = tuple(_targets(block))
    by_class = (t.lower() in _LINEAR_CLASS.lower() or matches(t, _LINEAR_CLASS) for t in targets)
    if not targets or any(by_class):
        return
    entries = (*targets, *patterns(block.get("ignore") or [], "ignore"))
    plain = {entry for entry in entries if not entry.startswith("re:")}
    expressions = [entry for entry in entries if entry.startswith("re:")]
    for module in linear_modules(checkpoint):
        names = _spellings(module)
        if plain.isdisjoint(names) and not any(matches(e, n) for e in expressions for n in names):
            raise LoadFailure(
                f"{module} is neither in `ignore` nor a target of any config group",
                REPAIR if is_kv_only(checkpoint) else "Add the unquantised modules to `ignore`.",
            )


def _targets(block: Json) -> Iterator[str]:
    """compressed_tensors.py: _quantization_scheme_map_from_config."""
    for name, group in json_object(block.get("config_groups", {}), "config_groups").items():
        targets = json_object(group, f"config_groups.{name}").get("targets")
        if not isinstance(targets, list) or (targets and type(group.get("weights")) is not dict):
            # llm-compressor writes such a group for Q's scales. A repair removes it.
            raise LoadFailure(f"config_groups.{name} needs both targets and weights", REPAIR)
        if not targets:
            continue
        check_scheme(group["weights"], f"{name}.weights", takes_group_order=True)
        inputs = group.get("input_activations")
        if inputs and (group.get("format") or block.get("format")) in _READS_INPUTS:
            check_scheme(inputs, f"{name}.input_activations", takes_group_order=True)
        yield from patterns(targets, f"{name}.targets")


def linear_modules(checkpoint: Checkpoint) -> Iterator[str]:
    """The projections of the layers with attention. The first expert stands for the others."""
    layers = tuple(f"{m.rpartition('.')[0]}." for m in checkpoint.decoder.attention.values())
    for name in checkpoint.weights:
        wanted = name.startswith(layers) and not _LATER_EXPERT.search(name)
        if wanted and (match := _LINEAR.fullmatch(name)):
            yield match[1]


def _spellings(module: str) -> set[str]:
    """The module's own name and its fused one, under every prefix that SGLang might give it."""
    *parents, leaf = module.split(".")
    paths = ([*parents, leaf], [*parents, PACKED.get(leaf, leaf)])
    tails = {".".join(path[start:]) for path in paths for start in range(len(path))}
    prefixes = ("model.", "model.language_model.", "language_model.model.")
    return tails | {
        prefix + tail for prefix in prefixes for tail in tails if tail.startswith("layers.")
    }
