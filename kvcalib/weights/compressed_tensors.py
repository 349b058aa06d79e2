"""compressed-tensors: groups of targets, each with a scheme for weights and one for inputs."""

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quantization_config
from kvcalib.checkpoint.names import PACKED, Q

from .scheme import (
    MXFP4,
    MXFP8,
    PER_CHANNEL,
    PER_TENSOR,
    Inputs,
    SchemeLookup,
    Tile,
    WeightScheme,
    matcher,
    setting,
    sizes,
    unsupported,
)

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
_MICROSCALED = {"mxfp4-pack-quantized": ("float", 4), "mxfp8-quantized": ("float", 8)}


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    block = quantization_config(checkpoint.config) or {}
    if block.get("sparsity_config") or block.get("moe_sparsity_config"):
        raise unsupported("compressed-tensors weights with sparsity")
    ignored = matcher(setting(block, "ignore", list))
    named = setting(block, "config_groups", dict)
    groups = [setting(named, name, dict) for name in named]
    targets = [(matcher(setting(group, "targets", list)), group) for group in groups]

    def scheme(module: str) -> WeightScheme | None:
        """A target that names the module wins over one that names its class."""
        kind = "Embedding" if "embed_tokens" in module else "Linear"
        found = [group for matches, group in targets if matches(module)]
        found += [group for group in groups if kind in setting(group, "targets", list)]
        if not found or ignored(module):
            return None
        return _scheme(module, found[0], str(found[0].get("format") or block.get("format")))

    return scheme


def _scheme(module: str, group: Json, form: str) -> WeightScheme | None:
    weights, inputs = setting(group, "weights", dict), setting(group, "input_activations", dict)
    # Early releases declared an fp8 cache as quantised outputs of q, k and v, so allow those.
    leaf = module.rpartition(".")[2]
    if group.get("output_activations") and PACKED.get(leaf, leaf) != PACKED[Q]:
        raise unsupported(f"the quantised outputs of {module}")
    if not weights:
        if inputs:
            raise unsupported(f"{module}, whose inputs are quantised though its weight is not")
        return None
    kind = (weights.get("type"), weights.get("num_bits"))
    tile, symmetric = _tile(weights), bool(weights.get("symmetric", True))
    if kind == ("float", 4) and form == "nvfp4-pack-quantized" and tile == (1, 16):
        unused_tensors = ("input_global_scale",)  # Hopper has no FP4 units: activations stay 16-bit
        return WeightScheme(
            "nvfp4",
            tile,
            global_scale="weight_global_scale",
            global_divides=True,
            unused_tensors=unused_tensors,
        )
    if form in _MICROSCALED and kind == _MICROSCALED[form] and tile == (1, 32):
        return MXFP4 if kind[1] == 4 else MXFP8
    if kind == ("float", 8) and form in _UNPACKED and symmetric:
        return WeightScheme("fp8", tile, _inputs(inputs, tile))
    if kind == ("int", 8) and form in _UNPACKED and symmetric:
        return WeightScheme("int8", tile, _inputs(inputs, tile))
    if kind in (("int", 4), ("int", 8)) and form == "pack-quantized" and tile[0] == 1:
        return WeightScheme(
            "int4-packed" if kind[1] == 4 else "int8-packed",
            tile,
            _inputs(inputs, tile),
            symmetric=symmetric,
            reordered=weights.get("actorder") in (True, "group", "dynamic"),
        )
    raise unsupported(f"compressed-tensors {kind[1]}-bit {kind[0]} weights in the format {form}")


def _tile(weights: Json) -> Tile:
    match weights.get("strategy"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group" | "tensor_group":
            return 1, sizes("group_size", [weights.get("group_size")], 1)[0]
        case "block":
            rows, columns = sizes("block_structure", weights.get("block_structure"), 2)
            return rows, columns
    raise unsupported(f"compressed-tensors weights with the strategy {weights.get('strategy')!r}")


def _inputs(inputs: Json, tile: Tile) -> Inputs | None:
    if not inputs:
        return None
    kind, strategy = (inputs.get("type"), inputs.get("num_bits")), inputs.get("strategy")
    static, symmetric = not inputs.get("dynamic"), bool(inputs.get("symmetric", True))
    group = tile[1] if tile[0] != 1 else None  # vLLM's block kernels scale inputs by the block
    if strategy == "group":
        group = sizes("group_size", [inputs.get("group_size")], 1)[0]
    if strategy in (("tensor",) if static else ("tensor", "token", "group")):
        if kind == ("float", 8) and symmetric and not (static and group):
            return Inputs("fp8", static, group)
        if kind == ("int", 8) and not group:
            return Inputs("int8", static, symmetric=symmetric)
    timing = "static" if static else "dynamic"
    raise unsupported(f"compressed-tensors {timing} {kind[1]}-bit {kind[0]} inputs per {strategy}")
