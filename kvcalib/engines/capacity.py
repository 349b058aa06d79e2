"""How many bytes a token takes in the cache, counted as vLLM's KV cache specs count them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvcalib.cache_format import FORMATS, CacheDtype
from kvcalib.checkpoint import projections
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.prediction import Capacity, LayerCache, Prediction

from .launch import Launch
from .vllm.needs import windowed_layers

# v1/kv_cache_interface.py: DS_MLA_STATE_CONTENT_BYTES
_PACKED_LATENTS = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
_INDEXER_BLOCK = 128  # its keys are fp8 with any cache, under a float32 scale for each so many
_KV_HEADS = ("num_kv_heads", "n_head_kv", "multi_query_group_num", "num_query_groups")
# Caches that hold a token's keys in part, or several tokens' as one.
_COMPRESSES = re.compile(r"\.(compressor|indexer)\.")


def capacity_of(checkpoint: Checkpoint, prediction: Prediction, launch: Launch) -> Capacity | None:
    """None for a format or a kind of attention whose layout is not known."""
    cache, decoder = prediction.kv_cache_dtype, checkpoint.decoder
    is_sparse_mla = decoder.is_mla and _count(text_config(checkpoint.config), "index_topk")
    if not is_sparse_mla and any(map(_COMPRESSES.search, checkpoint.weights)):
        return None
    if cache not in FORMATS and not (decoder.is_mla and cache in _PACKED_LATENTS):
        return None
    ours, in_16_bits = (
        tuple(_layers(checkpoint, prediction, dtype, launch.tp))
        for dtype in (cache, CacheDtype.BFLOAT16)
    )
    return Capacity.of(ours, in_16_bits, launch.fixed_length or decoder.context)


def _layers(
    checkpoint: Checkpoint, prediction: Prediction, cache: CacheDtype, tp: int
) -> Iterator[LayerCache]:
    """Every rank holds at least one KV head, and the whole of a latent."""
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    windowed, window = set(windowed_layers(checkpoint)), _count(config, "sliding_window")
    if window and decoder.model_type.startswith("cohere2"):  # vLLM's classes for it add one
        window += 1
    for layer in decoder.attention:
        if layer in decoder.kv_sharing:
            continue
        dtype = CacheDtype.BFLOAT16 if layer in prediction.skip_layers else cache
        if decoder.is_mla and not prediction.expands_latent:
            size = tp * _latent_bytes(checkpoint, layer, dtype)
        else:
            heads, k, v = _heads(checkpoint, layer, layer in windowed)
            size = max(heads, tp) * (FORMATS[dtype].bytes_for(k) + FORMATS[dtype].bytes_for(v))
        yield LayerCache(size, window if layer in windowed and window else None)


def _latent_bytes(checkpoint: Checkpoint, layer: int, dtype: CacheDtype) -> int:
    config, module = text_config(checkpoint.config), checkpoint.decoder.attention[layer]
    values = _count(config, "kv_lora_rank") + _count(config, "qk_rope_head_dim")
    size = _PACKED_LATENTS.get(dtype) or FORMATS[dtype].bytes_for(values)
    if f"{module}.indexer.wk.weight" in checkpoint.weights:
        key = _count(config, "index_head_dim")
        size += key + key // _INDEXER_BLOCK * 4
    return size


def _heads(checkpoint: Checkpoint, layer: int, is_windowed: bool) -> tuple[int, int, int]:
    """A layer's KV heads, and the sizes of each one's K and V."""
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    if decoder.is_mla:  # an expanded V is padded to K's size
        size = _count(config, "qk_nope_head_dim") + _count(config, "qk_rope_head_dim")
        return decoder.num_heads, size, size
    own = _own_settings(config, layer, is_windowed)
    size = _count(own, "head_dim") or _count(config, "kv_channels") or decoder.head_dim
    heads = _count(own, "num_key_value_heads", *_KV_HEADS) or decoder.num_kv_heads
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        heads = 1
    # Configs have many ways to give a layer its own count, and the projection has one.
    weight = checkpoint.weights.get(f"{decoder.attention[layer]}.{projections.K}.weight")
    if weight and len(weight.shape) == 2 and size and weight.shape[0] % size == 0:
        heads = weight.shape[0] // size
    return heads, size, _count(config, "v_head_dim") or size


def _own_settings(config: Mapping[str, Any], layer: int, is_windowed: bool) -> Mapping[str, Any]:
    """Gemma 4 gives its full-attention layers other heads, in either of two ways."""
    own = dict(config)
    if not is_windowed and (size := _count(config, "global_head_dim")):
        own["head_dim"] = size
        if config.get("attention_k_eq_v") and (n := _count(config, "num_global_key_value_heads")):
            own["num_key_value_heads"] = n
    overrides = config.get("per_layer_config")
    for number, settings in overrides.items() if isinstance(overrides, dict) else ():
        if number.lstrip("0") == str(layer).lstrip("0") and isinstance(settings, dict):
            own |= settings
    return own


def _count(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these keys that holds a count; else 0."""
    values = map(config.get, keys)
    return next((value for value in values if type(value) is int and 0 < value < 1 << 40), 0)
