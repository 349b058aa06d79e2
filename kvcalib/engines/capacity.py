"""How many bytes a token takes in the cache, counted as vLLM's KV cache specs count them."""

import re
from collections.abc import Iterator

from kvcalib.cache_format import FORMATS, CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import count_in, text_config
from kvcalib.prediction import Capacity, LayerCache, Prediction

from .launch import Launch

# v1/kv_cache_interface.py: DS_MLA_STATE_CONTENT_BYTES
_PACKED_LATENTS = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
_INDEXER_BLOCK = 128  # its keys are fp8 with any cache, under a float32 scale for each so many
# Caches that hold a token's keys in part, or several tokens' as one.
_COMPRESSES = re.compile(r"\.(compressor|indexer)\.")


def capacity_of(checkpoint: Checkpoint, prediction: Prediction, launch: Launch) -> Capacity | None:
    """None for a format or a kind of attention whose layout is not known."""
    cache, decoder = prediction.kv_cache_dtype, checkpoint.decoder
    is_sparse_mla = decoder.is_mla and count_in(text_config(checkpoint.config), "index_topk")
    if not is_sparse_mla and any(map(_COMPRESSES.search, checkpoint.weights)):
        return None
    if cache not in FORMATS and not (decoder.is_mla and cache in _PACKED_LATENTS):
        return None
    ours, in_16_bits = (
        tuple(_layers(checkpoint, prediction, as_launched, launch.tp))
        for as_launched in (True, False)
    )
    return Capacity.of(ours, in_16_bits, launch.fixed_length or decoder.context)


def _layers(
    checkpoint: Checkpoint, prediction: Prediction, as_launched: bool, tp: int
) -> Iterator[LayerCache]:
    """Every rank holds at least one KV head, and the whole of a latent."""
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    window = count_in(config, "sliding_window")
    if window and decoder.model_type.startswith("cohere2"):  # vLLM's classes for it add one
        window += 1
    for layer, shape in decoder.shapes.items():
        if layer in decoder.kv_sharing:
            continue
        in_16_bits = layer in prediction.skip_layers or not as_launched
        dtype = CacheDtype.BFLOAT16 if in_16_bits else prediction.cache_of(layer)
        if decoder.is_mla and not prediction.expands_latent:
            size = tp * _latent_bytes(checkpoint, layer, dtype)
        else:
            heads, k, v = shape.kv_heads, shape.k_size, shape.v_size
            if decoder.is_mla:  # an expanded V is padded to K's size
                heads = decoder.num_heads
                k = v = count_in(config, "qk_nope_head_dim") + count_in(config, "qk_rope_head_dim")
            size = max(heads, tp) * (FORMATS[dtype].bytes_for(k) + FORMATS[dtype].bytes_for(v))
        yield LayerCache(size, window if shape.is_windowed and window else None)


def _latent_bytes(checkpoint: Checkpoint, layer: int, dtype: CacheDtype) -> int:
    config, module = text_config(checkpoint.config), checkpoint.decoder.attention[layer]
    values = count_in(config, "kv_lora_rank") + count_in(config, "qk_rope_head_dim")
    size = _PACKED_LATENTS.get(dtype) or FORMATS[dtype].bytes_for(values)
    if f"{module}.indexer.wk.weight" in checkpoint.weights:
        key = count_in(config, "index_head_dim")
        size += key + key // _INDEXER_BLOCK * 4
    return size
