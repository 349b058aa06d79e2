"""Which parameter each stored scale reaches, in the order in which vLLM reads them."""

import re

from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.refusal import LoadFailure

from .architectures import Architecture
from .quantization import Quantization

_PARAMETER = re.compile(r"attn\.([qkv]_scale|[qkv]_zero_point|prob_scale)")
_CANONICAL = re.compile(r"(attn\.)?[qkv]_(scale|zero_point)")

# layers/quantization/base_config.py: get_cache_scale_mapper. A rule applies under the attention
# modules that it names, or under all.
_RENAMES = (
    ((), re.compile(r"kv_scale"), r"attn.k_scale"),
    (("self_attn", "mixer"), re.compile(r"[kv]_proj\.([kv])_scale"), r"attn.\1_scale"),
    (("self_attn",), re.compile(r"(?:qk)?qkv_proj\.([kv])_scale"), r"attn.\1_scale"),
    (("self_attn",), re.compile(r"(q)\.scale"), r"attn.\1_scale"),
    (("self_attn",), re.compile(r"([kv])_cache\.scale"), r"attn.\1_scale"),
)
# fp8.py and quark/quark.py add these.
_OUTPUT_RENAMES = (
    ((), re.compile(r"([qkv])_proj\.output_scale"), r"attn.\1_scale"),
    (("self_attn",), re.compile(r"prob_output_scale"), r"attn.prob_scale"),
)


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
        suffix = _renamed(scale, quantization)
        known = _is_attention(scale, decoder, architecture)
        heard = known and architecture.loader != "drops"
        parameter = _parameter(suffix, scale, quantization) if heard else None
        if parameter:
            routed[scale.layer].append((parameter, scale))
        elif not _is_dropped(suffix, scale, known, quantization, architecture):
            raise _unexpected(scale, known, quantization)
    return routed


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
    rules = _RENAMES + (_OUTPUT_RENAMES if quantization.method in ("fp8", "quark") else ())
    for leaves, pattern, target in rules:
        if (not leaves or leaf in leaves) and (match := pattern.fullmatch(scale.suffix)):
            return match.expand(target)
    # The general rule takes a name that ends in `.attn.k_scale` to be renamed already.
    if leaf != "attn" and re.fullmatch(r"[qkv]_(scale|zero_point)", scale.suffix):
        return f"attn.{scale.suffix}"
    return scale.suffix


def _is_attention(scale: StoredScale, decoder: Decoder, architecture: Architecture) -> bool:
    module = decoder.attention.get(scale.layer)
    if module is None:
        return False
    tail = f".{scale.layer}.{module.rpartition('.')[2]}"
    return scale.module in (module, *(stem + tail for stem in architecture.stems))


def _parameter(suffix: str, scale: StoredScale, quantization: Quantization) -> str | None:
    match = _PARAMETER.fullmatch(suffix)
    if match is None or not quantization.has_slots(scale.module):
        return None
    absent = "prob_scale" if quantization.slots == "float32" else "zero_point"
    return None if match[1].endswith(absent) else match[1]


def _is_dropped(
    suffix: str,
    scale: StoredScale,
    known: bool,
    quantization: Quantization,
    architecture: Architecture,
) -> bool:
    """models/utils.py: AutoWeightsLoader forgives only the last part of a name. It hands all that
    is under `model.` to a hand-written loader, where the class has one."""
    handed_over = scale.module.startswith("model.")
    if architecture.loader == "skips":
        return handed_over and not re.search(r"[qkv]_proj", suffix)
    if architecture.loader == "drops":  # model_loader/weight_utils.py: maybe_remap_kv_scale_name
        return handed_over and not suffix.endswith(("output_scale", "prob_scale"))
    if architecture.loader == "strict" or quantization.method is None:
        return False
    return known and bool(_CANONICAL.fullmatch(suffix))


def _unexpected(scale: StoredScale, known: bool, quantization: Quantization) -> LoadFailure:
    if not known:
        return LoadFailure(f"{scale.tensor.name} belongs to none of its attention layers")
    if quantization.method is None:
        return LoadFailure("it finds no quantisation config, so the scales have no parameters")
    return LoadFailure(
        f"with {quantization.method} it has no parameter for {scale.suffix}", layer=scale.layer
    )
