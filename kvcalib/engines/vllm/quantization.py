"""How vLLM reads a checkpoint's quantisation config.

Bare file names below are in model_executor/layers/quantization/.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.formats.base import is_fp8_scheme
from kvcalib.engines.config_groups import ACTIVATION_FORMATS, check_scheme, matches, patterns
from kvcalib.engines.startup import LoadFailure, json_object
from kvcalib.findings import CORRECT, OTHER_WEIGHTS, RECALIBRATE

from .release import Architecture
from .source import WITHOUT_SCALES

# modelopt.py: QUANT_ALGOS
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8")
_MODELOPT_NAMED = (*_MODELOPT_FP8, "NVFP4", "INT8_PB_WO", "MIXED_PRECISION")
_MODELOPT_FLAT_ONLY = ("W4A16_NVFP4", "MXFP8")
_MODELOPT_ALGOS = (*_MODELOPT_NAMED, *_MODELOPT_FLAT_ONLY)


@dataclass(frozen=True)
class Quantization:
    """What vLLM makes of the config. `method` is None if it builds the model without one.

    `parameters` is the dtype of the scale parameters that attention layers get, if any: float32
    from compressed_tensors.py, or the model's dtype from kv_cache.py.
    """

    method: str | None = None
    parameters: Literal["float32", "model-dtype"] | None = None
    auto: CacheDtype | None = None  # the quantised cache that `--kv-cache-dtype auto` gives
    has_scheme: bool = False  # compressed-tensors declares the cache
    per_head: bool = False
    knows_head_counts: bool = True
    algorithms: frozenset[str] = frozenset()  # ModelOpt's quant_algo, and those of its layers
    fp8_weights: bool = False  # every linear layer outside `excluded` is built as fp8
    static_inputs: bool = False  # and each of those takes an input_scale
    excluded: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # of compressed-tensors' weight groups
    mla_parameters: bool = False  # MLA layers get scale parameters too
    rules_scales_out: bool = False  # no config of this method gives attention any
    tested: bool = True  # the differential test has configs of this kind

    def has_parameters(self, module: str) -> bool:
        """quark/quark.py: an `exclude` entry that matches the inner attention module spares it."""
        if self.method != "quark":
            return self.parameters is not None
        return not any(matches(entry, f"{module}.attn") for entry in self.excluded)

    def refuses_e5m2(self, decoder: Decoder) -> bool:
        """layers/attention/attention.py: _init_kv_cache_quant."""
        if self.parameters == "float32":
            return self.auto is not None
        return any(self.has_parameters(module) for module in decoder.attention.values())


def read_quantization(checkpoint: Checkpoint, architecture: Architecture) -> Quantization:
    block, on_top = _find_block(checkpoint)
    method = _method(block) if block is not None else ""
    if block is None or not method:
        return Quantization()
    if method == "compressed-tensors":
        # attention/mla_attention.py does not look at the scheme.
        is_latent = checkpoint.decoder.is_mla and "expands-latent" not in architecture.traits
        return _compressed_tensors(block, is_latent or "needs-flag" in architecture.traits)
    if method == "fp8":
        return _fp8(block)
    if method == "quark":
        return _quark(block)
    if method == "mxfp8":  # `auto` never gives fp8
        return replace(_modelopt(_as_modelopt(block), None), auto=None)
    if method.startswith("modelopt"):
        found = _modelopt(block, checkpoint.side_config)
        # utils/torch_utils.py: resolve_kv_cache_dtype_string looks at the top level alone.
        return found if on_top else replace(found, auto=None)
    if method in WITHOUT_SCALES:
        return Quantization(method, rules_scales_out=True, tested=method in ("awq", "gptq"))
    raise LoadFailure(
        f"it has no built-in loader for quant_method {method!r} that kvcalib knows of",
        OTHER_WEIGHTS,
    )


def _find_block(checkpoint: Checkpoint) -> tuple[Json | None, bool]:
    """transformers_utils/config.py: get_config; model_loader/weight_utils.py: get_quant_config."""
    config = checkpoint.config
    text = config.get("text_config")
    places = (
        config.get("quantization_config"),
        checkpoint.side_config,
        text.get("quantization_config") if isinstance(text, dict) else None,
        config.get("compression_config"),
    )
    for rank, block in enumerate(places):
        if block is not None:
            return json_object(block, "the quantisation config"), rank < 2
    return None, False


def _method(block: Json) -> str:
    """transformers_utils/model_arch_config_convertor.py: _normalize_quantization_config."""
    producer = json_object(block.get("producer", {}), "producer").get("name")
    nested = json_object(block.get("quantization", {}), "quantization")
    algo = nested.get("quant_algo")
    if algo is not None and (producer == "modelopt" or "modelopt_quant_config" in nested):
        if str(algo).upper() in _MODELOPT_FLAT_ONLY:
            fix = "Export the checkpoint with a ModelOpt that writes its config into config.json."
            raise LoadFailure(f"it takes {algo} only from config.json's flat form", fix)
        if str(algo).upper() not in _MODELOPT_NAMED:
            raise LoadFailure(f"it does not know ModelOpt's quant_algo {algo!r}", CORRECT)
        return "modelopt"
    method = block.get("quant_method", "")
    if not isinstance(method, str):
        raise LoadFailure(f"quant_method is {method!r}, not a name", CORRECT)
    return method.lower().replace("compressed_tensors", "compressed-tensors")


def _compressed_tensors(block: Json, needs_flag: bool) -> Quantization:
    """compressed_tensors/compressed_tensors.py: from_config, validate_kv_cache_scheme."""
    weights = Quantization(
        "compressed-tensors",
        "float32",
        mla_parameters=True,
        tested="fp4" not in str(block.get("format")),
        targets=tuple(_weight_targets(block)),
        excluded=patterns(block.get("ignore", []), "ignore"),
    )
    if json_object(block.get("sparsity_config") or {}, "sparsity_config").get("targets"):
        raise LoadFailure("it no longer loads sparse weights", "Use a dense checkpoint.")
    scheme = block.get("kv_cache_scheme")
    if scheme is None:
        return weights
    if not is_fp8_scheme(scheme):
        raise LoadFailure("kv_cache_scheme is not an 8-bit float", RECALIBRATE)
    if scheme.get("strategy") not in ("tensor", "attn_head"):
        raise LoadFailure("kv_cache_scheme.strategy must be spelled out as tensor or attn_head")
    if not scheme.get("symmetric"):
        raise LoadFailure("kv_cache_scheme must spell out `symmetric: true`")
    return replace(
        weights,
        has_scheme=True,
        auto=None if needs_flag else CacheDtype.FP8_E4M3,
        per_head=scheme["strategy"] == "attn_head",
        knows_head_counts="config_groups" in block,
    )


def _weight_targets(block: Json) -> Iterator[str]:
    """compressed_tensors/compressed_tensors.py: _quantization_scheme_map_from_config."""
    for name, group in json_object(block.get("config_groups", {}), "config_groups").items():
        targets = patterns(json_object(group, f"group {name}").get("targets"), f"{name}.targets")
        if not targets or (len(targets) == 1 and targets[0].endswith("Attention")):
            continue
        for part in ("weights", "input_activations", "output_activations"):
            if part == "weights" or group.get(part):
                check_scheme(group.get(part), f"{name}.{part}", takes_group_order=False)
        rounds_inputs = (group.get("format") or block.get("format")) in ACTIVATION_FORMATS
        is_float = str(group["weights"].get("type")).lower() == "float"
        if rounds_inputs and not is_float and not group.get("input_activations"):
            raise LoadFailure(f"{name} has unpacked integer weights but no activations", CORRECT)
        yield from targets


def _fp8(block: Json) -> Quantization:
    """fp8.py: Fp8Config. It reads no KV key, so `auto` never gives fp8."""
    activations = block.get("activation_scheme")
    if activations not in ("static", "dynamic"):
        raise LoadFailure(f"activation_scheme is {activations!r}, not static or dynamic", CORRECT)
    size = block.get("weight_block_size")
    if size is not None and (type(size) is not list or len(size) != 2 or activations == "static"):
        raise LoadFailure("block-wise fp8 needs two block sizes and dynamic activations", CORRECT)
    ignored = block.get("ignored_layers") or block.get("modules_to_not_convert") or []
    excluded = patterns(ignored, "ignored_layers")
    static = activations == "static"
    return Quantization(
        "fp8", "model-dtype", fp8_weights=True, static_inputs=static, excluded=excluded
    )


def _quark(block: Json) -> Quantization:
    """quark/quark.py: from_config, validate_kv_cache_config. `auto` never gives fp8."""
    export = json_object(block.get("export"), "export")
    if group := patterns(export.get("kv_cache_group"), "export.kv_cache_group"):
        layers = json_object(block.get("layer_quant_config"), "layer_quant_config")
        outputs = [
            json_object(entry, f"layer_quant_config.{name}").get("output_tensors")
            for name, entry in layers.items()
            if any(fnmatchcase(name, pattern) for pattern in group)
        ]
        if not outputs or any(output != outputs[0] for output in outputs):
            raise LoadFailure("kv_cache_group needs equal entries in layer_quant_config", CORRECT)
        output = json_object(outputs[0], "the cache's output_tensors")
        if (output.get("dtype"), output.get("qscheme")) != ("fp8_e4m3", "per_tensor"):
            raise LoadFailure("Quark's cache must be fp8_e4m3 and per_tensor", CORRECT)
    return Quantization("quark", "model-dtype", excluded=patterns(block.get("exclude"), "exclude"))


def _as_modelopt(block: Json) -> Json:
    """modelopt.py: ModelOptMxFp8Config.from_config."""
    if "quantization" in block or block.get("quant_algo"):
        return block
    experts = str(block.get("moe_quant_algo") or "").upper()
    packing = experts, block.get("moe_quant_format"), block.get("group_size")
    if experts and packing != ("NVFP4", "nvfp4-pack-quantized", 16):
        raise LoadFailure("beside MXFP8 it takes only experts in packed NVFP4", CORRECT)
    settings = {
        "quant_algo": "MXFP8",
        "kv_cache_quant_algo": block.get("kv_cache_quant_algo"),
        "exclude_modules": block.get("ignored_layers") or [],
    }
    return {"quantization": settings}


def _modelopt(block: Json, side: Json | None) -> Quantization:
    """modelopt.py: from_config, get_quant_method."""
    auto = _modelopt_cache(block)
    algo = str(block.get("quantization", block).get("quant_algo") or "").upper()
    if algo == "MIXED_PRECISION" and "quantized_layers" not in block:
        # model_loader/weight_utils.py: get_quant_config turns to the side file.
        if (
            side is None
            or json_object(side.get("producer", {}), "producer").get("name") != "modelopt"
        ):
            raise LoadFailure("mixed precision needs ModelOpt's hf_quant_config.json", CORRECT)
        block = side
    if "quantization" in block:
        settings = json_object(block["quantization"], "quantization")
        cache = settings.get("kv_cache_quant_algo")
        excluded = settings.get("exclude_modules", [])
        required = {"group_size", "kv_cache_quant_algo", "exclude_modules"}
        if "NVFP4" in algo and (absent := sorted(required - settings.keys())):
            raise LoadFailure(f"NVFP4 needs {' and '.join(absent)} to be given", CORRECT)
    else:
        settings = block
        cache = "FP8" if is_fp8_scheme(block.get("kv_cache_scheme")) else None
        excluded = block.get("ignore", block.get("exclude_modules", []))
    if not algo:
        raise LoadFailure("it has no KV-only form of ModelOpt's config, which lacks a quant_algo")
    if algo not in _MODELOPT_ALGOS:
        raise LoadFailure(f"it does not know ModelOpt's quant_algo {algo!r}", CORRECT)
    if not isinstance(cache, str | None):
        raise LoadFailure(f"kv_cache_quant_algo is {cache!r}, not a name")
    mixed = algo == "MIXED_PRECISION"
    if mixed and not settings.get("quantized_layers"):
        raise LoadFailure("mixed precision needs quantized_layers", CORRECT)
    layers = json_object(settings["quantized_layers"], "quantized_layers") if mixed else {}
    entries = [json_object(entry, "each of quantized_layers") for entry in layers.values()]
    return Quantization(
        "modelopt",
        None if mixed and not cache else "model-dtype",
        auto=auto,
        mla_parameters=not mixed,
        tested=mixed or algo == "FP8",
        algorithms=frozenset({algo, *(str(e.get("quant_algo")).upper() for e in entries)}),
        static_inputs=algo == "FP8",
        fp8_weights=algo in (*_MODELOPT_FP8, "MXFP8"),
        excluded=patterns(excluded, "the list of excluded modules"),
    )


def _modelopt_cache(block: Json) -> CacheDtype | None:
    """utils/torch_utils.py: get_kv_cache_quant_algo_string."""
    holders = (block.get("quantization", block), block)
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    value = next((holder[key] for key in keys for holder in holders if holder.get(key)), None)
    if isinstance(value, dict):
        if is_fp8_scheme(value) and value.get("dynamic") is False:
            return CacheDtype.FP8_E4M3
        is_nvfp4 = (value.get("type"), value.get("num_bits")) == ("float", 4)
        return CacheDtype.NVFP4 if is_nvfp4 else None
    return {"fp8": CacheDtype.FP8_E4M3, "nvfp4": CacheDtype.NVFP4}.get(str(value).lower())
