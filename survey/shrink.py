"""A model type's default config, made small enough to build in a second.

Depth, width, experts and vocabulary shrink. Head sizes, head ratios and kinds of layers stay, since
they are what can break. This runs in the engines' environments too, so it imports no kvcalib.
"""

import math
import re
from copy import deepcopy
from typing import Any

import transformers

from .settings import PUBLISHED

Json = dict[str, Any]

VOCABULARY = 264
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|depth|(en|de)coder_layers|num_blocks")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_WIDTH = ("hidden_size", "n_embd", "d_model")
_MOST_HEADS, _MOST_LAYERS = 16, 8
# Keys by pattern, and the most that each may be.
_MOST = {
    r"moe_intermediate_size|expert_hidden_dim": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|dff|mlp_dim|intermediate_dim": 128,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"q_lora_rank|hidden_size_per_layer_input": 64,
    r"linear_num_(key|value)_heads|linear_num_heads|index_n_heads": 2,
    r"num_nextn_predict_layers|mtp_num_hidden_layers": 0,
}
_IS_A_WIDTH = re.compile(r"(?!.*(position|window|vocab|chunk|head_dim)).*(size|dim|width|channels)")
_IS_A_TOKEN = re.compile(r".*(_token_ids?|_token_index|_idx)")


def tiny_config(model_type: str, most: dict[str, int] | None = None) -> Any:
    """`most` caps further keys, by pattern."""
    full = transformers.AutoConfig.for_model(model_type)
    settings = full.to_dict()
    text = _find(settings, full.get_text_config().to_dict()) or settings
    for part in _parts(settings):
        part |= deepcopy(PUBLISHED.get(part.get("model_type"), {}))
    widths = _narrow(text)
    for part in _parts(settings):
        _shorten(part, is_text=part is text)
        _cap(part, widths, _MOST | (most or {}))
        if (heads := _key(part, _HEADS)) and (width := _key(part, _WIDTH)) and part is not text:
            part[heads] = math.gcd(part[heads], part[width])
    if "first_k_dense_replace" in text and text.get("mlp_layer_types"):
        text["first_k_dense_replace"] = text["mlp_layer_types"].count("dense")
    return type(full).from_dict(settings)


def _parts(settings: Json) -> list[Json]:
    nested = (value for key, value in settings.items() if key.endswith("_config"))
    return [settings, *(part for each in nested if type(each) is dict for part in _parts(each))]


def _find(settings: Json, wanted: Json) -> Json | None:
    keys = ("model_type", "vocab_size")
    alike = (part for part in _parts(settings) if all(part.get(k) == wanted.get(k) for k in keys))
    return next(alike, None)


def _key(settings: Json, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if type(settings.get(name)) is int), None)


def _narrow(text: Json) -> dict[int, int]:
    """Fewer heads of the same size. Returns the old width, and the new one."""
    heads_key, kv_key, width_key = (_key(text, names) for names in (_HEADS, _KV_HEADS, _WIDTH))
    if not heads_key or not width_key or "state_size" in text:
        return {}
    heads, width = text[heads_key], text[width_key]
    group = max(heads // text[kv_key or heads_key], 1)
    kv_heads = 2 if group <= 4 else 1
    fewer = kv_heads * min(group, _MOST_HEADS)
    text |= {heads_key: fewer} | ({kv_key: kv_heads} if kv_key else {})
    head = text.get("head_dim") or text.get("kv_lora_rank") or width // heads
    text[width_key] = fewer * head if width == heads * head else 256
    for count, size in (("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")):
        if type(text.get(size)) is int:
            text[count] = text[width_key] * text.get("mamba_expand", 2) // text[size]
            text |= {"mamba_d_ssm": text[count] * text[size]} if "mamba_d_ssm" in text else {}
    return {width: text[width_key]}


def _shorten(settings: Json, is_text: bool) -> None:
    """A tower keeps one layer, and the decoder enough to have one of every kind."""
    depths = [key for key, n in settings.items() if _DEPTH.fullmatch(key) and type(n) is int]
    for key in depths:
        whole = settings[key]
        lists = {k: v for k, v in settings.items() if type(v) is list and len(v) == whole > 3}
        kinds = (v for v in lists.values() if len(set(map(str, v))) <= 3)
        firsts = [kind.index(each) + 1 for kind in kinds for each in kind]
        firsts.append(settings.get("attn_layer_offset", 0) + 1)
        depth = min(whole, max(2, *firsts), _MOST_LAYERS) if is_text else 1
        if settings.get("num_kv_shared_layers"):
            settings["num_kv_shared_layers"], depth = depth, 2 * depth
        settings |= {key: depth} | {name: values[:depth] for name, values in lists.items()}
        if type(overrides := settings.get("per_layer_config")) is dict:
            settings["per_layer_config"] = {n: v for n, v in overrides.items() if int(n) < depth}
        for name in (k for k in settings if re.search("(index|indexes|indices|idxs|_ids)$", k)):
            if type(settings[name]) is list and "token" not in name:
                settings[name] = [n for n in settings[name] if n < depth]


def _cap(settings: Json, widths: dict[int, int], caps: dict[str, int]) -> None:
    for key, value in settings.items():
        most = next((n for pattern, n in caps.items() if re.fullmatch(pattern, key)), math.inf)
        if _IS_A_TOKEN.fullmatch(key) and type(value) in (int, list):
            settings[key] = _each(value, lambda n: n if n < VOCABULARY else 258 + n % 6)
        elif most < math.inf:
            settings[key] = _each(value, lambda n, most=most: min(n, most))
        elif _IS_A_WIDTH.fullmatch(key) and type(value) is int:
            settings[key] = widths.get(value, value)


def _each(value: Any, change: Any) -> Any:
    if type(value) is list:
        return [_each(item, change) for item in value]
    return change(value) if type(value) is int else value
