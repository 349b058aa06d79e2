"""compressed-tensors: llm-compressor's format, and the only one with a KV-only form."""

from .. import filenames, names
from ..contents import Checkpoint, Json
from ..edit import with_documents
from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config

_KV_ONLY: Json = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "quantization_status": "frozen",
    "config_groups": {},
    "ignore": [],
}


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    block = quantization_config(checkpoint.config) or {}
    return {filenames.CONFIG: is_fp8_scheme(block.get("kv_cache_scheme"))}


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    # vLLM reads this object raw, so no key may be left to a default.
    scheme = {
        "type": "float",
        "num_bits": 8,
        "strategy": "attn_head" if per_head else "tensor",
        "symmetric": True,
        "dynamic": False,
    }
    block = (quantization_config(checkpoint.config) or _KV_ONLY) | {"kv_cache_scheme": scheme}
    config = with_quantization_config(checkpoint.config, block)
    return with_documents(checkpoint, {filenames.CONFIG: config})


FORMAT = Format(
    "compressed-tensors",
    (names.ON_MODULE, names.ON_CHILD, names.ON_PROJECTION),
    _declarations,
    _declare,
)
