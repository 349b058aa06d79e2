"""`quant_method: fp8`: one scale a tensor (AutoFP8), or one a block (DeepSeek, Qwen)."""

from dataclasses import replace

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
    # Mistral's names, and those of stacked experts, which transformers writes too.
    renamed = replace(scheme, scale="weight_scale_inv", input_scale="activation_scale")
    stacked = replace(renamed, scale="scale_inv")

    def lookup(module: str) -> WeightScheme | None:
        if ignored(module):
            return None
        if module in checkpoint.weights:
            return stacked
        stored = [s for s in (scheme, renamed) if f"{module}.{s.scale}" in checkpoint.weights]
        return stored[0] if stored else scheme

    return lookup
