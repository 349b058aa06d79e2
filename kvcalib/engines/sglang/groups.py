"""compressed-tensors' config groups, which SGLang needs to cover every linear layer.

Files are in layers/quantization/compressed_tensors/.
"""

import re
from collections.abc import Iterator

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats.compressed_tensors import is_kv_only
from kvcalib.checkpoint.projections import PACKED
from kvcalib.engines.config_groups import ACTIVATION_FORMATS, check_scheme, matches, patterns
from kvcalib.engines.fixes import REPAIR
from kvcalib.engines.startup import LoadFailure, json_object

# utils.py: is_activation_quantization_format
_READS_INPUTS = (*ACTIVATION_FORMATS, "mxfp4-pack-quantized", "pack-quantized", "mxfp8-quantized")
_LINEAR = re.compile(r"(.*\.(?:\w+_proj|c_attn|c_fc))\.weight(?:_packed)?")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_LINEAR_CLASS = "RowParallelLinear"


def check_groups(checkpoint: Checkpoint, block: Json) -> None:
    """utils.py: find_matched_target raises for a layer that is neither targeted nor ignored."""
    targets = tuple(_targets(block))
    by_class = (t.lower() in _LINEAR_CLASS.lower() or matches(t, _LINEAR_CLASS) for t in targets)
    if not targets or any(by_class):
        return
    entries = (*targets, *patterns(block.get("ignore") or [], "ignore"))
    plain = {entry for entry in entries if not entry.startswith("re:")}
    expressions = [entry for entry in entries if entry.startswith("re:")]
    for module in _linear_modules(checkpoint):
        names = _spellings(module)
        if plain.isdisjoint(names) and not any(matches(e, n) for e in expressions for n in names):
            raise LoadFailure(
                f"{module} is neither in `ignore` nor a target of any config group",
                REPAIR if is_kv_only(checkpoint) else "Add the unquantised modules to `ignore`.",
            )


def _targets(block: Json) -> Iterator[str]:
    """compressed_tensors.py: _quantization_scheme_map_from_config."""
    for name, group in json_object(block.get("config_groups", {}), "config_groups").items():
        targets = json_object(group, f"config_groups.{name}").get("targets")
        if not isinstance(targets, list) or (targets and type(group.get("weights")) is not dict):
            # llm-compressor writes such a group for Q's scales. A repair removes it.
            raise LoadFailure(f"config_groups.{name} needs both targets and weights", REPAIR)
        if not targets:
            continue
        check_scheme(group["weights"], f"{name}.weights", takes_group_order=True)
        inputs = group.get("input_activations")
        if inputs and (group.get("format") or block.get("format")) in _READS_INPUTS:
            check_scheme(inputs, f"{name}.input_activations", takes_group_order=True)
        yield from patterns(targets, f"{name}.targets")


def _linear_modules(checkpoint: Checkpoint) -> Iterator[str]:
    """The projections of the layers with attention. The first expert stands for the others."""
    layers = tuple(f"{m.rpartition('.')[0]}." for m in checkpoint.decoder.attention.values())
    for name in checkpoint.weights:
        wanted = name.startswith(layers) and not _LATER_EXPERT.search(name)
        if wanted and (match := _LINEAR.fullmatch(name)):
            yield match[1]


def _spellings(module: str) -> set[str]:
    """The module's own name and its fused one, under every prefix that SGLang might give it."""
    *parents, leaf = module.split(".")
    paths = ([*parents, leaf], [*parents, PACKED.get(leaf, leaf)])
    tails = {".".join(path[start:]) for path in paths for start in range(len(path))}
    prefixes = ("model.", "model.language_model.", "language_model.model.")
    return tails | {
        prefix + tail for prefix in prefixes for tail in tails if tail.startswith("layers.")
    }
