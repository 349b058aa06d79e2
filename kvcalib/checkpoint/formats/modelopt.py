"""NVIDIA ModelOpt: a block in config.json, the side file hf_quant_config.json, or both."""

from dataclasses import replace
from functools import partial

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.edit import with_documents

from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config

# Each cache's name in the nested form, and its scheme in the flat one.
_SCHEMES: dict[str, Json] = {
    name: {"dynamic": False, "num_bits": bits, "type": "float"}
    for name, bits in (("FP8", 8), ("NVFP4", 4))
}
# Plain weights, declared so that engines take KV scales. transformers has no ModelOpt quantizer,
# and so loads the weights as if there were no config.
_PLAIN_WEIGHTS: Json = {
    "producer": {"name": "kvcalib"},
    "quant_method": "modelopt",
    "quant_algo": "FP8",
    "ignore": ["*"],
    "kv_cache_scheme": _SCHEMES["FP8"],
}


def side_block(checkpoint: Checkpoint) -> Json | None:
    return _nested(checkpoint.side_config or {})


def is_kv_only(checkpoint: Checkpoint) -> bool:
    """ModelOpt's export that quantises no weight, which no engine is known to load, or our own."""
    block = quantization_config(checkpoint.config)
    ours = any(block == _PLAIN_WEIGHTS | {"kv_cache_scheme": each} for each in _SCHEMES.values())
    return (ours and checkpoint.side_config is None) or not any(_algorithms(checkpoint))


def is_mixed_precision(checkpoint: Checkpoint) -> bool:
    return "MIXED_PRECISION" in _algorithms(checkpoint)


def with_plain_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Replace any quantisation config by one that exempts every weight."""
    return with_quantization_config(without_config(checkpoint), _PLAIN_WEIGHTS)


def without_config(checkpoint: Checkpoint) -> Checkpoint:
    return with_documents(with_quantization_config(checkpoint, None), {filenames.SIDE_CONFIG: None})


def _algorithms(checkpoint: Checkpoint) -> list[object]:
    block = quantization_config(checkpoint.config) or {}
    blocks = (block, _nested(block) or {}, side_block(checkpoint) or {})
    return [settings.get("quant_algo") for settings in blocks]


def _nested(document: Json) -> Json | None:
    block = document.get("quantization")
    return block if isinstance(block, dict) else None


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    documents = {
        filenames.CONFIG: quantization_config(checkpoint.config),
        filenames.SIDE_CONFIG: checkpoint.side_config,
    }
    return {file: _declares(block) for file, block in documents.items() if block is not None}


def _declares(document: Json) -> bool:
    block = _nested(document) or document
    scheme, algo = block.get("kv_cache_scheme"), block.get("kv_cache_quant_algo")
    return is_fp8_scheme(scheme) or "FP8" in (str(scheme).upper(), str(algo).upper())


def _declare(checkpoint: Checkpoint, per_head: bool, cache: str = "FP8") -> Checkpoint:
    if (block := quantization_config(checkpoint.config)) is not None:
        checkpoint = with_quantization_config(checkpoint, _declared(block, cache))
    if (side := checkpoint.side_config) is not None:
        checkpoint = with_documents(checkpoint, {filenames.SIDE_CONFIG: _declared(side, cache)})
    return checkpoint


def _declared(document: Json, cache: str) -> Json:
    """Without `producer` in the nested form, or `quant_method` in the flat one, vLLM takes the
    weights for unquantised. They are added where absent."""
    if (nested := _nested(document)) is not None:
        nested = _without_layer_map(nested) | {"kv_cache_quant_algo": cache}
        nested.pop("kv_cache_scheme", None)
        return {"producer": {"name": "modelopt"}} | document | {"quantization": nested}
    flat = _without_layer_map(document) | {
        "quant_method": document.get("quant_method") or "modelopt",
        "kv_cache_scheme": _SCHEMES[cache],
    }
    return flat | {"kv_cache_quant_algo": cache} if "kv_cache_quant_algo" in flat else flat


def _without_layer_map(block: Json) -> Json:
    """The per-layer map describes the old scales; the new ones cover every layer alike."""
    stale = ("kv_cache_quantized_layers", "kv_cache_schema_version")
    return {key: value for key, value in block.items() if key not in stale}


FORMAT = Format(
    "modelopt", (names.ON_PROJECTION, names.ON_MODULE, names.ON_CHILD), _declarations, _declare
)
NVFP4_FORMAT = replace(FORMAT, declare=partial(_declare, cache="NVFP4"))
