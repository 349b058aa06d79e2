"""`quant_method: fp8`: AutoFP8's format, and the block-wise one of DeepSeek and Qwen."""

from dataclasses import replace

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint

from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    block = quantization_config(checkpoint.config) or {}
    scheme = block.get("kv_cache_scheme")
    declared = scheme == "static" or is_fp8_scheme(scheme)
    return {filenames.CONFIG: declared or block.get("kv_cache_quant_algo") == "FP8"}


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    # SGLang's key. vLLM has none for this format, and needs --kv-cache-dtype fp8.
    block = (quantization_config(checkpoint.config) or {}) | {"kv_cache_quant_algo": "FP8"}
    if block.get("kv_cache_scheme") and not is_fp8_scheme(block["kv_cache_scheme"]):
        block["kv_cache_scheme"] = "static"
    return with_quantization_config(checkpoint, block)


FORMAT = Format(
    "fp8", (names.ON_MODULE, names.ON_CHILD, names.ON_PROJECTION), _declarations, _declare
)
# MiniMax's `quant_method: mxfp8` has the same key for its cache.
MXFP8_FORMAT = replace(FORMAT, name="mxfp8")
