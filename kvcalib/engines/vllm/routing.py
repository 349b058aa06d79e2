"""Which parameter each stored scale reaches, in the order in which vLLM reads them."""

import re

from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.startup import LoadFailure

from .quantization import Quantization
from .release import Architecture
from .source import RENAMES

_PARAMETER = re.compile(r"attn\.([qkv]_scale|[qkv]_zero_point|prob_scale)")
_USUAL_NAME = re.compile(r"(attn\.)?[qkv]_(scale|zero_point)")


def route_scales(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> dict[int, list[tuple[str, StoredScale]]]:
    """For each layer, the tensors that load and their parameters. Later ones overwrite earlier."""
    decoder = checkpoint.decoder
    routed: dict[int, list[tuple[str, StoredScale]]] = {layer: [] for layer in decoder.attention}
    for scale in _in_loading_order(checkpoint):
        is_draft = scale.module in decoder.draft or scale.module.startswith("mtp.")
        if is_draft and architecture.skips_draft:
            continue
        known = _is_attention(scale, decoder, architecture)
        outcome = architecture.outcome(quantization.method, scale.suffix)
        if outcome and known and quantization.has_parameters(scale.module):
            parameter = f"{scale.role}_scale" if outcome == "holds" else None
            is_dropped = outcome == "drops"
        else:
            suffix = _renamed(scale, quantization)
            loadable = known and architecture.takes_scales(quantization.method)
            parameter = _parameter(suffix, scale, quantization) if loadable else None
            is_dropped = _is_dropped(suffix, scale, known, quantization, architecture)
        if parameter:
            routed[scale.layer].append((parameter, scale))
        elif not is_dropped:
            raise _unexpected(scale, known, quantization, architecture)
    return routed


def is_surveyed(
    checkpoint: Checkpoint, quantization: Quantization, architecture: Architecture
) -> bool:
    """Whether the real loader was given every name that this checkpoint has."""
    decoder = checkpoint.decoder
    return all(
        _is_attention(scale, decoder, architecture)
        and architecture.outcome(quantization.method, scale.suffix)
        for scale in checkpoint.scales
        if not decoder.is_draft(scale)
    )


def _in_loading_order(checkpoint: Checkpoint) -> list[StoredScale]:
    """model_loader/weight_utils.py: safetensors_weights_iterator, _natural_sort_key."""

    def order(scale: StoredScale) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", scale.file)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], scale.tensor.name

    listed = set(checkpoint.listed)
    return sorted((scale for scale in checkpoint.scales if scale.file in listed), key=order)


def _renamed(scale: StoredScale, quantization: Quantization) -> str:
    if quantization.method is None:
        return scale.suffix
    leaf = scale.module.rpartition(".")[2]
    for rule in RENAMES:
        applies = not rule.modules or leaf in rule.modules
        applies &= not rule.methods or quantization.method in rule.methods
        if applies and (match := re.fullmatch(rule.pattern, scale.suffix)):
            return match.expand(rule.parameter)
    # The general rule takes a name that ends in `.attn.k_scale` to be renamed already.
    if leaf != "attn" and re.fullmatch(r"[qkv]_(scale|zero_point)", scale.suffix):
        return f"attn.{scale.suffix}"
    return scale.suffix


def _is_attention(scale: StoredScale, decoder: Decoder, architecture: Architecture) -> bool:
    module = decoder.attention.get(scale.layer)
    if module is None:
        return False
    tail = f".{scale.layer}.{module.rpartition('.')[2]}"
    return scale.module in (module, *(prefix + tail for prefix in architecture.prefixes))


def _parameter(suffix: str, scale: StoredScale, quantization: Quantization) -> str | None:
    match = _PARAMETER.fullmatch(suffix)
    if match is None or not quantization.has_parameters(scale.module):
        return None
    absent = "prob_scale" if quantization.parameters == "float32" else "zero_point"
    return None if match[1].endswith(absent) else match[1]


def _is_dropped(
    suffix: str,
    scale: StoredScale,
    known: bool,
    quantization: Quantization,
    architecture: Architecture,
) -> bool:
    """Whether a scale with no parameter is dropped, rather than raised on.

    models/utils.py: AutoWeightsLoader ignores an unexpected name only by its last part. It passes
    everything under `model.` to the class's own loader, if there is one.
    """
    own_loader = known or scale.module.startswith("model.")
    if architecture.loader == "skips":
        return own_loader and not re.search(r"[qkv]_proj", suffix)
    if architecture.loader == "drops":  # model_loader/weight_utils.py: maybe_remap_kv_scale_name
        return own_loader and not suffix.endswith(("output_scale", "prob_scale"))
    if architecture.loader == "strict" or quantization.method is None:
        return False
    return known and bool(_USUAL_NAME.fullmatch(suffix))


def _unexpected(
    scale: StoredScale, known: bool, quantization: Quantization, architecture: Architecture
) -> LoadFailure:
    if architecture.loader != "drops" and not architecture.takes_scales(quantization.method):
        fix = "Serve it without scales. `kvcalib verify SOURCE` measures whether 1.0 is safe."
        return LoadFailure("its class for this model has no place for KV scales", fix)
    if not known:
        return LoadFailure(f"{scale.tensor.name} belongs to none of its attention layers")
    if quantization.method is None:
        return LoadFailure("it finds no quantisation config, so the scales have no parameters")
    return LoadFailure(
        f"with {quantization.method} it has no parameter for {scale.suffix}", layer=scale.layer
    )
