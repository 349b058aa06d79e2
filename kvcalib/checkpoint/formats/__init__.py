"""Formats say where a scale is stored: tensor names and config keys. Engines say what follows."""

from kvcalib.checkpoint import edit, filenames
from kvcalib.checkpoint.contents import Checkpoint, Json

from . import compressed_tensors, fp8, modelopt, quark
from .base import Format, is_fp8_scheme, quantization_config, with_quantization_config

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
    "without_cache",
]

_FORMATS = {
    each.name: each
    for each in (
        compressed_tensors.FORMAT,
        fp8.FORMAT,
        fp8.MXFP8_FORMAT,
        modelopt.FORMAT,
        quark.FORMAT,
    )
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
    if _has_plain_weights(checkpoint):
        return [(modelopt.with_plain_weights(checkpoint), modelopt.NVFP4_FORMAT), *usual]
    return [(checkpoint, modelopt.NVFP4_FORMAT), *usual] if method == "modelopt" else usual


def without_cache(checkpoint: Checkpoint) -> Checkpoint:
    """With no KV scales, and no config that selects a cache. What describes the weights stays."""
    bare = edit.with_scale_tensors(checkpoint, [])
    if _has_plain_weights(bare):
        return modelopt.without_config(bare)
    if format_of(bare) is compressed_tensors.FORMAT:  # this drops the old scales' groups
        bare = compressed_tensors.FORMAT.declare(bare, False)
    block, side = quantization_config(bare.config), bare.side_config
    bare = with_quantization_config(bare, block and _without_cache_keys(block))
    return edit.with_documents(bare, {filenames.SIDE_CONFIG: side and _without_cache_keys(side)})


def _without_cache_keys(block: Json) -> Json:
    kept = {key: value for key, value in block.items() if not key.startswith("kv_cache_")}
    if isinstance(nested := kept.get("quantization"), dict):
        kept["quantization"] = _without_cache_keys(nested)
    return kept


def _has_plain_weights(checkpoint: Checkpoint) -> bool:
    method = quant_method(checkpoint)
    kv_only = {"modelopt": modelopt.is_kv_only, "compressed-tensors": compressed_tensors.is_kv_only}
    return method is None or (method in kv_only and kv_only[method](checkpoint))


def declares_nvfp4(checkpoint: Checkpoint) -> bool:
    """In ModelOpt's format, whose scales are amax / 448 for that cache and for fp8 alike."""
    is_nvfp4 = str(other_cache_format(checkpoint)).lower() in ("nvfp4", "4-bit float")
    return is_nvfp4 and quant_method(checkpoint) == "modelopt"


def other_cache_format(checkpoint: Checkpoint) -> str | None:
    """A declared cache format other than e4m3, such as NVFP4 or int8."""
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
