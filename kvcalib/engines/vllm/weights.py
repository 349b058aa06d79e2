"""Weights that vLLM would refuse or misread.

A quantisation config turns off its check for missing weights (model_loader/default_loader.py:
load_weights), so it serves such a model without a warning.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.checkpoint.formats import modelopt, quant_method
from kvcalib.checkpoint.names import FUSED_IN_TURN, OUTPUT, PACKED, K, Q, V
from kvcalib.engines.config_groups import matches
from kvcalib.engines.startup import LoadFailure, check_heads, check_settings
from kvcalib.findings import REPAIR, Code, Finding, Remedy

from .quantization import Quantization
from .release import NAME, Architecture

_PROJECTIONS = (Q, K, V, *FUSED_IN_TURN, *OUTPUT)
_INPUT_SCALES = ("input_scale", "activation_scale")  # the second is Mistral's


def check_buildable(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture, tp: int
) -> None:
    """config/model.py: verify_with_parallel_config; each model class's __init__."""
    check_heads(checkpoint.decoder, tp)
    check_settings(checkpoint, architecture.requires)
    if (
        "plain-modelopt" in architecture.traits
        and quant_method(checkpoint) == "modelopt"
        and modelopt.is_kv_only(checkpoint)
    ):
        raise LoadFailure("this class raises on a ModelOpt config that quantises no weight")
    if architecture.unnamed_embedding:
        _check_unnamed_embedding(checkpoint, quantization)
    modules = (module for _, module in _projections(checkpoint))
    if quantization.method is None and any(_has_scale(checkpoint, m) for m in modules):
        raise LoadFailure("the weights are quantised, but it recognises no quantisation config")


def activation_of(checkpoint: Checkpoint) -> str | None:
    keys = ("hidden_activation", "hidden_act", "activation_function")
    return next(
        (str(name) for key in keys if (name := text_config(checkpoint.config).get(key))), None
    )


def building_guesses(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> Iterator[str]:
    """What stops some of the classes that were read may stop one that was only surveyed."""
    if (activation := activation_of(checkpoint)) not in (None, architecture.activation):
        yield f"that this class runs with the activation {activation!r:.40}"
    if any(matches(target, "") for target in quantization.targets):
        yield "that this class takes a target that matches the empty name"


def needs_text_only(checkpoint: Checkpoint, architecture: Architecture) -> bool:
    """Some classes expect `vision_tower.vision_model.`, which transformers 5.27 omits."""
    flat = "vision_tower.embeddings.patch_embedding.weight"
    is_flat = flat in checkpoint.weights or f"model.{flat}" in checkpoint.weights
    return is_flat and "flat-tower" in architecture.traits


def check_vision_tower(own_command: bool) -> Finding:
    """For a checkpoint that `needs_text_only`. Only a command that kvcalib chooses has the flag."""
    reason = "it does not know the names under which this vision tower was saved"
    fix = "To serve images too, start from the published checkpoint."
    if not own_command:
        raise LoadFailure(reason, Remedy("default-cache", after=fix))
    return Code.TEXT_ONLY.finding(f"vLLM can serve text alone: {reason}.", fix, NAME)


def check_weights(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> Iterator[Finding]:
    decoder = checkpoint.decoder
    if "hybrid" not in architecture.traits and len(decoder.attention) < decoder.num_layers:
        message = (
            f"The config has {decoder.num_layers} layers, and the listed shards hold attention "
            f"weights for {len(decoder.attention)}."
        )
        yield Code.WEIGHTS_MISMATCH.finding(message, "Restore the missing shard.", NAME)
    if not quantization.fp8_weights:
        return
    in_fp8 = [(n, m) for n, m in _projections(checkpoint) if not _is_excluded(m, quantization)]
    faulty = {layer for layer, module in in_fp8 if not _is_scaled_fp8(checkpoint, module)}
    message = (
        f"quant_method {quant_method(checkpoint)} declares fp8 weights, but this layer's are not "
        "fp8 with a weight scale: vLLM casts them and serves garbage."
    )
    fix = "If the weights are not quantised, remove the quantisation config."
    for layer in sorted(faulty):
        yield Code.WEIGHTS_MISMATCH.finding(message, fix, NAME, layer)
    if not quantization.static_inputs:
        return
    unscaled = {
        layer
        for layer, module in in_fp8
        if not any(f"{module}.{name}" in checkpoint.weights for name in _INPUT_SCALES)
    }
    message = (
        "The config declares static fp8 inputs, but this layer has no input_scale: vLLM leaves "
        "it unset and serves garbage."
    )
    setting = (
        "quant_algo to W8A16_FP8" if quantization.algorithms else "activation_scheme to dynamic"
    )
    fix = f"If only the weights are quantised, set {setting}."
    for layer in sorted(unscaled - faulty):
        yield Code.WEIGHTS_MISMATCH.finding(message, fix, NAME, layer)


def _check_unnamed_embedding(checkpoint: Checkpoint, quantization: Quantization) -> None:
    """compressed_tensors.py: get_quant_method. A target that matches the empty name claims it."""
    target = next((target for target in quantization.targets if matches(target, "")), None)
    ignored = any(matches(entry, "") for entry in quantization.excluded)
    packed = any(name.endswith("embed_tokens.weight_packed") for name in checkpoint.weights)
    if target is not None and not ignored and not packed:
        raise LoadFailure(
            f"the target {target!r:.80} matches the embedding, which this class leaves unnamed",
            REPAIR if target == "re:^$" else "Make that target match no empty name.",
        )


def _projections(checkpoint: Checkpoint) -> Iterator[tuple[int, str]]:
    for layer, attention in checkpoint.decoder.attention.items():
        for name in _PROJECTIONS:
            if f"{attention}.{name}.weight" in checkpoint.weights:
                yield layer, f"{attention}.{name}"


def _has_scale(checkpoint: Checkpoint, module: str) -> bool:
    return any(f"{module}.weight_scale{end}" in checkpoint.weights for end in ("", "_inv"))


def _is_scaled_fp8(checkpoint: Checkpoint, module: str) -> bool:
    stored = checkpoint.weights[f"{module}.weight"].dtype
    return stored.startswith("F8") and _has_scale(checkpoint, module)


def _is_excluded(module: str, quantization: Quantization) -> bool:
    """fp8.py matches whole names; modelopt.py also parts of names, and wildcards."""
    parent, _, leaf = module.rpartition(".")
    names = (module, f"{parent}.{PACKED.get(leaf, leaf)}")
    if quantization.method == "fp8":
        return not {_unprefixed(name) for name in names}.isdisjoint(
            _unprefixed(entry) for entry in quantization.excluded if entry.endswith(_PROJECTIONS)
        )
    return any(
        entry in name or fnmatchcase(name, entry)
        for name in names
        for entry in quantization.excluded
    )


def _unprefixed(name: str) -> str:
    """vLLM rewrites the prefixes of weights and of ignored layers alike."""
    return re.sub(r"^(model\.|language_model\.|transformer\.)+", "", name)
