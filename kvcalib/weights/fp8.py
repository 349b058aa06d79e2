"""`quant_method: fp8`: one scale a tensor (AutoFP8), or one a block (DeepSeek, Qwen)."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import quantization_config

from .scheme import (
    PER_TENSOR,
    Inputs,
    SchemeLookup,
    WeightScheme,
    matcher,
    setting,
    sizes,
    unsupported,
)


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    block = quantization_config(checkpoint.config) or {}
    activations, blocks = block.get("activation_scheme"), block.get("weight_block_size")
    if activations not in (("dynamic",) if blocks else ("static", "dynamic")):
        raise unsupported(f"these fp8 weights with activation_scheme {activations!r}")
    scheme = WeightScheme("fp8", PER_TENSOR, Inputs("fp8", static=activations == "static"))
    if blocks:
        rows, columns = sizes("weight_block_size", blocks, 2)
        # Despite its name, weight_scale_inv multiplies the stored values.
        scheme = WeightScheme(
            "fp8", (rows, columns), Inputs("fp8", False, columns), "weight_scale_inv"
        )
    ignored = matcher(
        setting(block, "ignored_layers", list) or setting(block, "modules_to_not_convert", list)
    )
    return lambda module: None if ignored(module) else scheme
