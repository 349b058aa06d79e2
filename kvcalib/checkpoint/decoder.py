"""The shape of a checkpoint's text decoder, from its config and tensor names alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvcalib.errors import CheckpointError, UnsupportedError

from .names import K, ScaleName
from .other_kinds import check_is_decoder, no_decoder
from .shards import FLOAT_NAMES, TensorInfo
from .stacks import DRAFT, OTHER_TOWER, Stack, attention_stacks

_WRAPPED = ("text_config", "llm_config", "language_config", "thinker_config")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "num_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "embed_dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "attention_heads")
_KV_HEADS = (
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "multi_query_group_num",
    "num_query_groups",
)
# Without `layer_types`, every layer has the window, but for each so many in these families.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "gemma3_text": 6}
MAX_LAYERS = MAX_HEADS = 10_000
_MAX_COUNT = 1 << 40
# A top-level key of config.json, which other tools keep when they quantise the weights.
FITTED_CONTEXT = "kvcalib_fitted_context"


@dataclass(frozen=True)
class LayerShape:
    """A layer's KV heads, the sizes of each one's K and V, and whether its window slides."""

    kv_heads: int
    k_size: int
    v_size: int
    is_windowed: bool


@dataclass(frozen=True)
class Decoder:
    """`attention` maps each layer that has a KV cache to its attention module's name on disk.

    `kv_sharing` maps a layer that reads another layer's cache to that layer. `draft` lists the
    attention modules of speculative (MTP) layers, which are not part of the main model.
    `shapes` has an entry for each layer in `attention`; with MLA, it describes no cache.
    `fitted_context` is the most tokens that a learned edit of Q and K holds for, if there is one.

    Where a layer has several attention modules, each counts as a layer, as it does in vLLM.
    """

    architecture: str
    model_type: str
    num_layers: int
    num_heads: int
    stated_kv_heads: int  # num_key_value_heads alone, on which old fingerprints depend
    head_dim: int
    vocab_size: int
    context: int | None
    dtype: str
    is_mla: bool
    attention: Mapping[int, str]
    shapes: Mapping[int, LayerShape]
    kv_sharing: Mapping[int, int]
    draft: tuple[str, ...]
    hidden_size: int = 0
    fitted_context: int | None = None
    modules_per_layer: int = 1

    @cached_property
    def num_kv_heads(self) -> int:
        """The first layer's. Without `uniform_heads`, some layers have another count."""
        return next(iter(self.shapes.values())).kv_heads

    @property
    def uniform_heads(self) -> bool:
        return all(shape.kv_heads == self.num_kv_heads for shape in self.shapes.values())

    @property
    def sharing_a_cache(self) -> set[int]:
        """The layers that read another's cache, and those others."""
        return {*self.kv_sharing, *self.kv_sharing.values()}

    @property
    def windowed(self) -> list[int]:
        return [layer for layer, shape in self.shapes.items() if shape.is_windowed]

    def placed(self, scale: ScaleName) -> ScaleName:
        """A name alone does not tell where a module ends that lies deeper in its layer."""
        inner, _, suffix = scale.suffix.partition(".")
        first = scale.layer * self.modules_per_layer
        for layer in range(first, first + self.modules_per_layer):
            if self.attention.get(layer) == f"{scale.module}.{inner}":
                return replace(scale, module=self.attention[layer], layer=layer, suffix=suffix)
        return scale

    def is_draft(self, scale: ScaleName) -> bool:
        return bool(DRAFT.search(scale.module)) or scale.layer >= self.num_layers

    def owns(self, scale: ScaleName) -> bool:
        """Whether a scale is meant for a module in `attention`, even under a wrong prefix."""
        module = self.attention.get(scale.layer, "")
        same_leaf = module.rpartition(".")[2] == scale.module.rpartition(".")[2]
        return same_leaf and not self.is_draft(scale) and not OTHER_TOWER.search(scale.module)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, under any wrappers."""
    nested = next((config[key] for key in _WRAPPED if isinstance(config.get(key), dict)), None)
    return config if nested is None else text_config(nested)


def count_in(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these keys that holds a count; else 0."""
    values = map(config.get, keys)
    return next((value for value in values if type(value) is int and 0 < value < _MAX_COUNT), 0)


def describe_decoder(
    name: str, config: Mapping[str, Any], weights: Mapping[str, TensorInfo]
) -> Decoder:
    text, stacks = text_config(config), attention_stacks(weights)

    def count(*keys: str, most: int = _MAX_COUNT) -> int | None:
        key = next((key for key in keys if text.get(key) is not None), None)
        if key is not None and (type(text[key]) is not int or not 0 <= text[key] <= most):
            raise CheckpointError(
                f"{name}/config.json: {key} is {text[key]!r:.80}, not a count up to {most:,}.",
                "Correct the config.",
            )
        return text[key] if key else None

    check_is_decoder(name, config)
    depth = count(*_DEPTH, most=MAX_LAYERS) or _listed_depth(text)
    stack = _decoder_stack(name, weights, stacks, count(*_WIDTH), depth)
    per_layer = stack.modules_per_layer
    if per_layer > 1:  # transformers then counts the modules in num_hidden_layers
        depth = count("num_layers", most=MAX_LAYERS) or depth
    depth = min(depth or stack.depth, MAX_LAYERS)
    attention = {n * per_layer + nth: m for m, (n, nth) in stack.attention.items() if n < depth}
    if not attention:
        raise no_decoder(name, weights)
    draft = [m for each in stacks for m in each.attention if DRAFT.search(m)]
    draft += [module for module, (layer, _) in stack.attention.items() if layer >= depth]
    # Multimodal configs may leave their text model's sizes to the defaults of its class.
    if text is not config and not {"num_attention_heads", "vocab_size"} <= text.keys():
        text = {**_class_defaults(text), **text}
    num_heads = count(*_HEADS, "num_heads", most=MAX_HEADS)
    hidden_size = count(*_WIDTH)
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
    architectures, attention = config.get("architectures"), dict(sorted(attention.items()))
    head_dim = count("head_dim") or count_in(text, "kv_channels") or hidden_size // num_heads
    return Decoder(
        architecture=str(architectures[0]) if architectures and type(architectures) is list else "",
        model_type=str(config.get("model_type", "")),
        num_layers=depth * per_layer,
        num_heads=num_heads,
        stated_kv_heads=count("num_key_value_heads", most=MAX_HEADS) or num_heads,
        head_dim=head_dim,
        vocab_size=count("vocab_size") or 0,
        context=count("max_position_embeddings", "n_positions"),
        dtype=_dtype(config, weights),
        is_mla=bool(count("kv_lora_rank")),
        attention=attention,
        shapes=_shapes(text, weights, attention, num_heads, head_dim),
        kv_sharing=_kv_sharing(layer_types, shared),
        draft=tuple(draft),
        hidden_size=hidden_size,
        fitted_context=_fitted_context(name, config),
        modules_per_layer=per_layer,
    )


def _listed_depth(text: Mapping[str, Any]) -> int | None:
    kinds = text.get("layer_types") or text.get("layers_block_type")
    return len(kinds) if type(kinds) is list else None


def _decoder_stack(
    name: str,
    weights: Mapping[str, TensorInfo],
    stacks: Sequence[Stack],
    width: int | None,
    depth: int | None,
) -> Stack:
    """The one whose width and depth are the text model's. A tower can have any name."""
    fits = {s.name: (width in s.sizes, s.depth >= (depth or 0), s.depth == depth) for s in stacks}
    own = [stack for stack in stacks if not DRAFT.search(stack.name)]
    best = [stack for stack in own if fits[stack.name] == max(fits[s.name] for s in own)]
    if len(best) > 1:
        raise UnsupportedError(
            f"{name} has several stacks of attention layers, {best[0].name} and {best[1].name}.",
            "kvcalib judges models with one. Remove the other, if an earlier export left it.",
        )
    if not best:
        raise no_decoder(name, weights)
    return best[0]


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


def _shapes(
    text: Mapping[str, Any],
    weights: Mapping[str, TensorInfo],
    attention: Mapping[int, str],
    num_heads: int,
    head_dim: int,
) -> dict[int, LayerShape]:
    """Configs have many ways to give layers unequal heads, so where K's rows differ, they count."""
    keys = {layer: weights.get(f"{module}.{K}.weight") for layer, module in attention.items()}
    rows = {layer: k.shape[0] for layer, k in keys.items() if k and len(k.shape) == 2}
    is_unequal, shapes = len(set(rows.values())) > 1, {}
    for layer in attention:
        is_windowed = _is_windowed(text, layer)
        own = _own_settings(text, layer, is_windowed)
        size, heads = count_in(own, "head_dim") or head_dim, count_in(own, *_KV_HEADS)
        if text.get("multi_query") is True and not text.get("new_decoder_architecture"):
            heads = 1
        if (is_unequal or not heads) and size and layer in rows:
            stored, rest = divmod(rows[layer], size)
            heads = stored if 0 < stored <= num_heads and not rest else heads
        heads = min(heads or num_heads, MAX_HEADS)
        shapes[layer] = LayerShape(heads, size, count_in(text, "v_head_dim") or size, is_windowed)
    return shapes


def _is_windowed(text: Mapping[str, Any], layer: int) -> bool:
    if type(kinds := text.get("layer_types")) is list:
        return "sliding" in str(kinds[layer : layer + 1])
    if not text.get("sliding_window") or text.get("use_sliding_window") is False:
        return False
    every = text.get("sliding_window_pattern") or _FULL_EVERY.get(str(text.get("model_type")))
    return type(every) is not int or (layer + 1) % every != 0


def _own_settings(text: Mapping[str, Any], layer: int, is_windowed: bool) -> Mapping[str, Any]:
    """Gemma 4 gives its full-attention layers other heads, in either of two ways."""
    own = dict(text)
    if not is_windowed and (size := count_in(text, "global_head_dim")):
        own["head_dim"] = size
        if text.get("attention_k_eq_v") and (n := count_in(text, "num_global_key_value_heads")):
            own["num_key_value_heads"] = n
    overrides = text.get("per_layer_config")
    for number, settings in overrides.items() if isinstance(overrides, dict) else ():
        if number.lstrip("0") == str(layer).lstrip("0") and isinstance(settings, dict):
            own |= settings
    return own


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


def _dtype(config: Mapping[str, Any], weights: Mapping[str, TensorInfo]) -> str:
    declared = (
        block.get(key)
        for block in (config, text_config(config))
        for key in ("dtype", "torch_dtype")
    )
    stored = (FLOAT_NAMES[each.dtype] for each in weights.values() if each.dtype in FLOAT_NAMES)
    return next((str(d) for d in declared if d in FLOAT_NAMES.values()), next(stored, "float32"))


def _kv_sharing(layer_types: Any, shared: int) -> dict[int, int]:
    """Each of the last `shared` layers reads the last earlier layer of its own type."""
    if not shared:
        return {}
    first = len(layer_types) - shared
    last = {str(kind): layer for layer, kind in enumerate(layer_types[:first])}
    tail = enumerate(layer_types[first:], first)
    return {layer: last[str(kind)] for layer, kind in tail if str(kind) in last}
