"""`quant_method: mxfp8`, as MiniMax writes it: e4m3 values, with an exponent for each 32."""

from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import quantization_config

from .scheme import MXFP8, SchemeLookup, WeightScheme, matcher, setting, unsupported


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    block = quantization_config(checkpoint.config) or {}
    if experts := block.get("moe_quant_algo"):
        raise unsupported(f"MXFP8 weights whose experts are {experts!s:.40}")
    ignored = matcher(setting(block, "ignored_layers", list))
    renamed = replace(MXFP8, scale="weight_scale_inv")

    def lookup(module: str) -> WeightScheme | None:
        if ignored(module):
            return None
        return renamed if f"{module}.{renamed.scale}" in checkpoint.weights else MXFP8

    return lookup
