"""NVIDIA ModelOpt: a block in config.json, the side file hf_quant_config.json, or both."""

from .. import filenames, names
from ..contents import Checkpoint, Json
from ..edit import with_documents
from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config


def side_block(checkpoint: Checkpoint) -> Json | None:
    block = (checkpoint.side_config or {}).get("quantization")
    return block if isinstance(block, dict) else None


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    found = {}
    if (block := quantization_config(checkpoint.config)) is not None:
        scheme = block.get("kv_cache_scheme")
        named = "FP8" in (scheme, block.get("kv_cache_quant_algo"))
        found[filenames.CONFIG] = named or is_fp8_scheme(scheme)
    if (side := side_block(checkpoint)) is not None:
        found[filenames.SIDE_CONFIG] = side.get("kv_cache_quant_algo") == "FP8"
    return found


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    documents = {}
    if (block := quantization_config(checkpoint.config)) is not None:
        scheme = {"dynamic": False, "num_bits": 8, "type": "float"}
        block = block | {"kv_cache_scheme": scheme}
        documents[filenames.CONFIG] = with_quantization_config(checkpoint.config, block)
    if (side := side_block(checkpoint)) is not None:
        side = side | {"kv_cache_quant_algo": "FP8"}
        documents[filenames.SIDE_CONFIG] = (checkpoint.side_config or {}) | {"quantization": side}
    return with_documents(checkpoint, documents)


FORMAT = Format(
    "modelopt", (names.ON_PROJECTION, names.ON_MODULE, names.ON_CHILD), _declarations, _declare
)
