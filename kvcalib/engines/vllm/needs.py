"""What a model's attention layers ask of a backend, as far as its config and weights tell."""

from dataclasses import dataclass
from typing import Literal

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import text_config

from .release import Architecture

# transformers_utils/model_arch_config_convertor.py: is_mm_prefix_lm.
_ATTEND_WITHIN_IMAGES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
# Without `layer_types`, every layer has the window, but for each so many in these families.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "gemma3_text": 6}


@dataclass(frozen=True)
class Needs:
    """The question that vLLM's selector is asked."""

    kind: Literal["full", "mla", "sparse"]
    head_size: int
    features: frozenset[str]  # of per_head, sinks, images, window and float32
    cache: CacheDtype = CacheDtype.FP8_E4M3
    float16: bool = False  # the model runs in float16, and kvcalib may add no --dtype
    alibi: bool = False
    flag: str | None = None  # as given: some backends take `fp8` and not `fp8_e4m3`


def needs_of(checkpoint: Checkpoint, architecture: Architecture, text_only: bool) -> Needs:
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    sinks = (f"{m}.{name}" for m in decoder.attention.values() for name in ("sinks", "sink_bias"))
    has = {
        "sinks": any(name in checkpoint.weights for name in sinks),
        "images": not text_only and _attends_within_images(checkpoint),
        "window": bool(windowed_layers(checkpoint)),
    }
    features = frozenset(name for name, needed in has.items() if needed)
    if not decoder.is_mla:
        alibi = decoder.model_type in ("bloom", "mpt") or config.get("alibi") is True
        return Needs("full", decoder.head_dim, features, alibi=alibi)
    latent, turned, plain = (
        size if type(size := config.get(key)) is int else 0
        for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    )
    if "expands-latent" in architecture.traits:
        return Needs("full", plain + turned, features)
    return Needs("sparse" if config.get("index_topk") else "mla", latent + turned, features)


def windowed_layers(checkpoint: Checkpoint) -> list[int]:
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    if type(kinds := config.get("layer_types")) is list:
        return [
            n for n, kind in enumerate(kinds) if "sliding" in str(kind) and n in decoder.attention
        ]
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return []
    every = config.get("sliding_window_pattern") or _FULL_EVERY.get(str(config.get("model_type")))
    return [n for n in decoder.attention if type(every) is not int or (n + 1) % every]


def _attends_within_images(checkpoint: Checkpoint) -> bool:
    config, text = checkpoint.config, text_config(checkpoint.config)
    gemma4 = text is not config and text.get("use_bidirectional_attention") == "vision"
    usual = checkpoint.decoder.model_type in _ATTEND_WITHIN_IMAGES or gemma4
    return bool(config.get("is_mm_prefix_lm", usual))
