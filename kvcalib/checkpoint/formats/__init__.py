"""Formats say where a scale is stored: tensor names and config keys. Engines say what follows."""

from ..contents import Checkpoint
from . import compressed_tensors, fp8, modelopt, quark
from .base import Format, quantization_config

__all__ = ["Format", "format_of", "quant_method", "quantization_config"]

_FORMATS = {
    module.FORMAT.name: module.FORMAT for module in (compressed_tensors, fp8, modelopt, quark)
}


def quant_method(checkpoint: Checkpoint) -> str | None:
    """The declared method, such as `fp8` or `awq`; None for an unquantised checkpoint."""
    block = quantization_config(checkpoint.config)
    if block is None:
        return None if checkpoint.side_config is None else "modelopt"
    method = str(block.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in block):
        return "modelopt"
    return method.replace("compressed_tensors", "compressed-tensors") or "unknown"


def format_of(checkpoint: Checkpoint) -> Format | None:
    """The checkpoint's own format; None if it is unquantised or has no place for KV scales."""
    return _FORMATS.get(quant_method(checkpoint) or "")
