"""Formats say where a scale is stored: tensor names and config keys. Engines say what follows."""

from kvcalib.checkpoint.contents import Checkpoint

from . import compressed_tensors, fp8, modelopt, quark
from .base import Format, is_fp8_scheme, quantization_config

__all__ = [
    "Format",
    "declares_nvfp4",
    "format_of",
    "formats_for_nvfp4",
    "formats_to_write",
    "is_fp8_scheme",
    "other_cache_format",
    "quant_method",
    "quantization_config",
]

_FORMATS = {
    module.FORMAT.name: module.FORMAT for module in (compressed_tensors, fp8, modelopt, quark)
}


def quant_method(checkpoint: Checkpoint) -> str | None:
    """The declared method, such as `fp8` or `awq`; None for an unquantised checkpoint."""
    block = quantization_config(checkpoint.config)
    if block is None:
        return None if checkpoint.side_config is None else "modelopt"
    method = str(block.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (
        not method and {"quant_algo", "quantization"} & set(block)
    ):
        return "modelopt"
    return method.replace("compressed_tensors", "compressed-tensors") or "unknown"


def format_of(checkpoint: Checkpoint) -> Format | None:
    """The checkpoint's own format; None if it is unquantised or has no place for KV scales."""
    return _FORMATS.get(quant_method(checkpoint) or "")


def formats_to_write(checkpoint: Checkpoint) -> list[tuple[Checkpoint, Format | None]]:
    """The formats that could hold new scales, best first, each with the checkpoint to declare in.

    Quantised weights keep their format. Plain weights get a KV-only compressed-tensors config,
    which also replaces a KV-only ModelOpt one. For a model that transformers cannot load under
    compressed-tensors, ModelOpt's format comes first.
    """
    if quant_method(checkpoint) == "modelopt" and modelopt.is_kv_only(checkpoint):
        checkpoint = modelopt.without_config(checkpoint)
    own = format_of(checkpoint) if quant_method(checkpoint) else compressed_tensors.FORMAT
    if (
        own is compressed_tensors.FORMAT
        and compressed_tensors.is_kv_only(checkpoint)
        and compressed_tensors.architecture_fault(checkpoint)
    ):
        return [(modelopt.with_plain_weights(checkpoint), modelopt.FORMAT), (checkpoint, own)]
    return [(checkpoint, own)]


def formats_for_nvfp4(checkpoint: Checkpoint) -> list[tuple[Checkpoint, Format | None]]:
    """Only ModelOpt's can declare that cache. In any other, a launch flag has to name it."""
    usual, method = formats_to_write(checkpoint), quant_method(checkpoint)
    kv_only = {"modelopt": modelopt.is_kv_only, "compressed-tensors": compressed_tensors.is_kv_only}
    if method is None or (method in kv_only and kv_only[method](checkpoint)):
        return [(modelopt.with_plain_weights(checkpoint), modelopt.NVFP4_FORMAT), *usual]
    return [(checkpoint, modelopt.NVFP4_FORMAT), *usual] if method == "modelopt" else usual


def declares_nvfp4(checkpoint: Checkpoint) -> bool:
    return str(other_cache_format(checkpoint)).lower() in ("nvfp4", "4-bit float")


def other_cache_format(checkpoint: Checkpoint) -> str | None:
    """A declared cache format whose scales do not fit e4m3, such as NVFP4 or int8."""
    block = quantization_config(checkpoint.config) or {}
    holders = (block, block.get("quantization"), modelopt.side_block(checkpoint))
    declared = quark.cache_dtypes(block) + [
        holder.get(key)
        for holder in holders
        if isinstance(holder, dict)
        for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    ]
    for value in filter(None, declared):
        if isinstance(value, dict) and not is_fp8_scheme(value):
            return f"{value.get('num_bits')}-bit {value.get('type')}"
        if isinstance(value, str) and value.lower() not in ("fp8", "fp8_e4m3", "static", "none"):
            return value
    return None
