"""NVIDIA ModelOpt: one `quant_algo` for the model or, in mixed precision, one for each module."""

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import modelopt, quantization_config
from kvcalib.errors import CheckpointError

from .scheme import (
    MXFP8,
    PER_CHANNEL,
    PER_TENSOR,
    Inputs,
    SchemeLookup,
    WeightScheme,
    aliases,
    matcher,
    setting,
    unsupported,
)

# Hopper has no FP4 units, so vLLM runs NVFP4 through Marlin with 16-bit activations.
_NVFP4 = WeightScheme(
    "nvfp4", (1, 16), global_scale="weight_scale_2", unused_tensors=("input_scale",)
)
_ALGORITHMS = {
    "FP8": WeightScheme("fp8", PER_TENSOR, Inputs("fp8", static=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightScheme("fp8", PER_CHANNEL, Inputs("fp8", static=False)),
    "FP8_PB_WO": WeightScheme("fp8", (128, 128), Inputs("fp8", static=False, group=128)),
    "W8A16_FP8": WeightScheme("fp8", PER_TENSOR, unused_tensors=("input_scale",)),
    "MXFP8": MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    own = quantization_config(checkpoint.config) or {}
    blocks = (own, setting(own, "quantization", dict), modelopt.side_block(checkpoint) or {})
    algorithms = {str(block["quant_algo"]).upper() for block in blocks if block.get("quant_algo")}
    if len(algorithms) > 1:
        raise CheckpointError(
            f"The configs of {checkpoint.name} disagree: {' and '.join(sorted(algorithms))}.",
            "Give config.json and hf_quant_config.json the same quant_algo.",
        )
    if not algorithms:
        return lambda module: None
    keys = ("ignore", "exclude_modules")
    ignored = matcher(name for b in blocks for key in keys for name in setting(b, key, list))
    if algorithms != {"MIXED_PRECISION"}:
        scheme = _scheme(algorithms.pop())
        return lambda module: None if ignored(module) else scheme
    layers: dict[str, object] = {}
    for block in reversed(blocks):
        entries = setting(block, "quantized_layers", dict)
        layers |= {name: setting(entries, name, dict).get("quant_algo") for name in entries}

    def mixed(module: str) -> WeightScheme | None:
        before, experts, _ = module.partition(".experts.")
        names = aliases(module) + (aliases(f"{before}.experts") if experts else [])
        algorithm = next((layers[name] for name in names if name in layers), None)
        return None if algorithm is None or ignored(module) else _scheme(str(algorithm).upper())

    return mixed


def _scheme(algorithm: str) -> WeightScheme:
    if algorithm not in _ALGORITHMS:
        raise unsupported(f"ModelOpt {algorithm} weights")
    return _ALGORITHMS[algorithm]
