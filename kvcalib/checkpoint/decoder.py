"""The shape of a checkpoint's text decoder, from its config and tensor names alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvcalib.errors import CheckpointError, UnsupportedError

from .names import ScaleName
from .projections import MARKS_ATTENTION

_ATTENTION = re.compile(
    r"(?P<module>(?:.*\.)?(?P<layer>\d+)\.(?:self_attn|self_attention|attn|attention|mixer))\."
    rf"(?:{'|'.join(MARKS_ATTENTION)})\."
)
_OTHER_TOWER = re.compile(r"vision|visual|audio|encoder|projector|resampler")
_DRAFT = re.compile(r"(^|\.)(mtp|nextn)")
MAX_LAYERS = MAX_HEADS = 10_000
_MAX_COUNT = 1 << 40
# A top-level key of config.json, which other tools keep when they quantise the weights.
FITTED_CONTEXT = "kvcalib_fitted_context"


@dataclass(frozen=True)
class Decoder:
    """`attention` maps each layer that has a KV cache to its attention module's name on disk.

    `kv_sharing` maps a layer that reads another layer's cache to that layer. `draft` lists the
    attention modules of speculative (MTP) layers, which are not part of the main model.
    Without `uniform_heads`, some layers have another count of KV heads than `num_kv_heads`.
    `fitted_context` is the most tokens that a learned edit of Q and K holds for, if there is one.
    """

    architecture: str
    model_type: str
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context: int | None
    dtype: str
    is_mla: bool
    attention: Mapping[int, str]
    kv_sharing: Mapping[int, int]
    draft: tuple[str, ...]
    hidden_size: int = 0
    uniform_heads: bool = True
    fitted_context: int | None = None

    def is_draft(self, scale: ScaleName) -> bool:
        return bool(_DRAFT.search(scale.module)) or scale.layer >= self.num_layers

    def owns(self, scale: ScaleName) -> bool:
        """Whether a scale is meant for a module in `attention`, even under a wrong prefix."""
        module = self.attention.get(scale.layer, "")
        same_leaf = module.rpartition(".")[2] == scale.module.rpartition(".")[2]
        return same_leaf and not self.is_draft(scale) and not _OTHER_TOWER.search(scale.module)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def describe_decoder(name: str, config: Mapping[str, Any], tensors: Mapping[str, str]) -> Decoder:
    """`tensors` maps each weight's name to its safetensors dtype."""
    text = text_config(config)

    def count(*keys: str, most: int = _MAX_COUNT) -> int | None:
        key = next((key for key in keys if text.get(key) is not None), None)
        if key is not None and (type(text[key]) is not int or not 0 <= text[key] <= most):
            raise CheckpointError(
                f"{name}/config.json: {key} is {text[key]!r:.80}, not a count up to {most:,}.",
                "Correct the config.",
            )
        return text[key] if key else None

    modules = _attention_modules(tensors)
    num_layers = count("num_hidden_layers", "n_layer", "n_layers", most=MAX_LAYERS)
    num_layers = num_layers or min(max(modules.values(), default=-1) + 1, MAX_LAYERS)
    draft = [m for m, layer in modules.items() if _DRAFT.search(m) or layer >= num_layers]
    attention = {layer: module for module, layer in modules.items() if module not in draft}
    if not attention or config.get("is_encoder_decoder"):
        raise UnsupportedError(
            f"{name} has no decoder attention layers that kvcalib recognises.",
            "Give a decoder-only language model in Hugging Face format.",
        )
    # Multimodal configs may leave their text model's sizes to the defaults of its class.
    if text is not config and not {"num_attention_heads", "vocab_size"} <= text.keys():
        text = {**_class_defaults(text), **text}
    num_heads = count("num_attention_heads", "n_head", "n_heads", most=MAX_HEADS)
    hidden_size = count("hidden_size", "n_embd", "d_model")
    if not num_heads or not hidden_size:
        raise CheckpointError(
            f"{name}/config.json gives no head count or hidden size.", "Correct the config."
        )
    shared, layer_types = count("num_kv_shared_layers") or 0, text.get("layer_types")
    if shared and not (isinstance(layer_types, list) and shared < len(layer_types)):
        raise CheckpointError(
            f"{name}/config.json has layers that share a cache, but no layer_types to say whose.",
            "Save the config again with transformers, which writes that list.",
        )
    architectures = config.get("architectures")
    return Decoder(
        architecture=str(architectures[0]) if architectures and type(architectures) is list else "",
        model_type=str(config.get("model_type", "")),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=count("num_key_value_heads", most=MAX_HEADS) or num_heads,
        head_dim=count("head_dim") or hidden_size // num_heads,
        vocab_size=count("vocab_size") or 0,
        context=count("max_position_embeddings", "n_positions"),
        dtype=_dtype(config, tensors),
        is_mla=bool(count("kv_lora_rank")),
        attention=dict(sorted(attention.items())),
        kv_sharing=_kv_sharing(layer_types, shared),
        draft=tuple(draft),
        hidden_size=hidden_size,
        uniform_heads=_has_uniform_heads(text),
        fitted_context=_fitted_context(name, config),
    )


def _fitted_context(name: str, config: Mapping[str, Any]) -> int | None:
    if FITTED_CONTEXT not in config:
        return None
    tokens = config[FITTED_CONTEXT]
    if type(tokens) is not int or not 1 <= tokens <= _MAX_COUNT:
        raise CheckpointError(
            f"{name}/config.json: {FITTED_CONTEXT} is {tokens!r:.80}, not a number of tokens.",
            "Restore the context that the weights were fitted for, as a whole number.",
        )
    return tokens


def _has_uniform_heads(text: Mapping[str, Any]) -> bool:
    """Gemma 4 may give its full-attention layers a count of their own, in either of two ways."""
    overrides = text.get("per_layer_config")
    layers = overrides.values() if isinstance(overrides, dict) else ()
    counts = [layer.get("num_key_value_heads") for layer in layers if isinstance(layer, dict)]
    counts.append(text.get("num_global_key_value_heads"))
    return all(count in (None, text.get("num_key_value_heads")) for count in counts)


def _class_defaults(text: Mapping[str, Any]) -> dict[str, int]:
    """The defaults that published configs rely on (transformers 5.17's configuration classes)."""
    return {
        "gemma3_text": {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
        },
        "llama": {"num_attention_heads": 32, "hidden_size": 4096, "vocab_size": 32_000},
    }.get(str(text.get("model_type")), {})


def _attention_modules(names: Iterable[str]) -> dict[str, int]:
    matches = (_ATTENTION.match(name) for name in names if ".experts." not in name)
    return {m["module"]: int(m["layer"]) for m in matches if m and not _OTHER_TOWER.search(m[0])}


def _dtype(config: Mapping[str, Any], tensors: Mapping[str, str]) -> str:
    floats = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
    declared = (
        block.get(key)
        for block in (config, text_config(config))
        for key in ("dtype", "torch_dtype")
    )
    stored = (floats[dtype] for dtype in tensors.values() if dtype in floats)
    return next((str(d) for d in declared if d in floats.values()), next(stored, "float32"))


def _kv_sharing(layer_types: Any, shared: int) -> dict[int, int]:
    """Each of the last `shared` layers reads the last earlier layer of its own type."""
    if not shared:
        return {}
    first = len(layer_types) - shared
    last = {str(kind): layer for layer, kind in enumerate(layer_types[:first])}
    tail = enumerate(layer_types[first:], first)
    return {layer: last[str(kind)] for layer, kind in tail if str(kind) in last}
