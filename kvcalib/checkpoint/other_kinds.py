"""What people give in place of a decoder's checkpoint: say what it is, and what to do."""

from collections.abc import Collection, Mapping
from typing import Any

from kvcalib.errors import CheckpointError, KvcalibError, UnsupportedError

from .shards import TensorInfo
from .stacks import has_linear_attention

_GGUF = "Give the model's Hugging Face checkpoint: a GGUF file has no place for KV scales."


def not_a_folder(name: str) -> KvcalibError:
    if name.lower().endswith(".gguf"):
        return UnsupportedError(f"{name} is a GGUF file, which is llama.cpp's format.", _GGUF)
    return CheckpointError(f"{name} is a file.", "Give the folder that holds config.json.")


def without_config(name: str, files: Collection[str]) -> KvcalibError:
    if "adapter_config.json" in files:
        return UnsupportedError(
            f"{name} is a LoRA adapter, and KV scales belong to the model that it adapts.",
            "Give that model. To calibrate with the adapter, merge it into the model first.",
        )
    if any(file.lower().endswith(".gguf") for file in files):
        return UnsupportedError(f"{name} holds GGUF files, which is llama.cpp's format.", _GGUF)
    return CheckpointError(
        f"{name} has no config.json.", "Give a checkpoint in Hugging Face format."
    )


def check_is_decoder(name: str, config: Mapping[str, Any]) -> None:
    marked = config.keys() & {"draft_vocab_size", "speculators_model_type"}
    if marked or "eagle3" in str(config.get("architectures")).lower():
        raise UnsupportedError(
            f"{name} is a draft model for speculative decoding, such as EAGLE-3. Its cache changes "
            "how often its tokens are accepted, and not the answers.",
            "Give the model that it drafts for.",
        )
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(
            f"{name} is an encoder-decoder model.", "Give a decoder-only language model."
        )


def no_decoder(name: str, weights: Mapping[str, TensorInfo]) -> UnsupportedError:
    if has_linear_attention(weights):
        return UnsupportedError(
            f"{name} has state-space or linear-attention layers, and no decoder attention.",
            "Serve it as it is: it has no KV cache to quantise.",
        )
    return UnsupportedError(
        f"{name} has no decoder attention layers that kvcalib recognises.",
        "Give a decoder-only language model in Hugging Face format.",
    )
