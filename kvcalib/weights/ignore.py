"""Tell the engines that some Linears of a quantised checkpoint now hold 16-bit weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.edit import with_documents
from kvcalib.checkpoint.formats import quant_method, quantization_config
from kvcalib.checkpoint.formats.base import with_quantization_config
from kvcalib.checkpoint.names import PACKED

from .matrix import FLOATS
from .scheme import aliases, setting

# Copies of AWQ's and GPTQ's block. Their own libraries would prefer a stale one to config.json.
_COPIES = ("quant_config.json", "quantize_config.json")


def with_ignored(checkpoint: Checkpoint, modules: Sequence[str]) -> Checkpoint:
    """`modules` are names on disk, and take in every part of a fused matrix."""
    if not modules:
        return checkpoint
    method, names = quant_method(checkpoint) or "", _spellings(checkpoint, modules)
    if method == "awq" and not _block(checkpoint).get("modules_to_not_convert"):
        # Without a list, vLLM goes by the tensors. With one, it needs all of them there.
        names += _spellings(checkpoint, _plain_matrices(checkpoint))
    ignoring, names = _IGNORE_LISTS[method], list(dict.fromkeys(names))
    if block := _block(checkpoint):
        checkpoint = with_quantization_config(checkpoint, ignoring(block, names))
    if method == "modelopt" and (side := checkpoint.side_config):
        checkpoint = with_documents(checkpoint, {filenames.SIDE_CONFIG: ignoring(side, names)})
    files = tuple(file for file in checkpoint.other_files if file not in _COPIES)
    return replace(checkpoint, other_files=files)


def _block(checkpoint: Checkpoint) -> Json:
    return quantization_config(checkpoint.config) or {}


def _spellings(checkpoint: Checkpoint, modules: Sequence[str]) -> list[str]:
    """Some engine classes match only the fused name, and a multimodal model has two prefixes."""
    if {"text_config", "vision_config"} & checkpoint.config.keys():
        return [name for module in modules for name in aliases(module)]
    parts = [module.rpartition(".") for module in modules]
    return [*modules, *(f"{parent}.{PACKED[leaf]}" for parent, _, leaf in parts if leaf in PACKED)]


def _plain_matrices(checkpoint: Checkpoint) -> list[str]:
    return [
        name.removesuffix(".weight")
        for name, tensor in checkpoint.weights.items()
        if name.endswith(".weight") and tensor.dtype in FLOATS and len(tensor.shape) == 2
    ]


def _in_list(key: str) -> Callable[[Json, list[str]], Json]:
    return lambda block, names: block | {key: [*setting(block, key, list), *names]}


def _modelopt(block: Json, names: list[str], usual_key: str = "ignore") -> Json:
    if nested := setting(block, "quantization", dict):
        return block | {"quantization": _modelopt(nested, names, "exclude_modules")}
    for key in block.keys() & {"ignore", "exclude_modules"} or {usual_key}:
        block = _in_list(key)(block, names)
    if layers := setting(block, "quantized_layers", dict):
        gone = set(names)
        block["quantized_layers"] = {name: own for name, own in layers.items() if name not in gone}
    return block


def _gptq(block: Json, names: list[str]) -> Json:
    """The first rule that matches a module counts."""
    rule = f"-:({'|'.join(map(re.escape, names))})$"
    return block | {"dynamic": {rule: {}} | setting(block, "dynamic", dict)}


_IGNORE_LISTS: dict[str, Callable[[Json, list[str]], Json]] = {
    "compressed-tensors": _in_list("ignore"),
    "quark": _in_list("exclude"),
    "awq": _in_list("modules_to_not_convert"),
    "modelopt": _modelopt,
    "gptq": _gptq,
}
