"""Biases of zero for a Llama's attention, which change nothing until a fit learns K's.

A 4-bit cache spends its few levels on a constant that all keys share, and only a bias can take that
out. For a Llama, transformers and the engines agree on how to ask for biases. They then expect one
on each of the four projections.
"""

from dataclasses import replace

from . import filenames, names
from .contents import Checkpoint
from .edit import with_documents
from .shards import FLOAT_NAMES, new_zeros


def with_zero_biases(checkpoint: Checkpoint) -> Checkpoint:
    """They go in K's shard, which an edit rewrites anyway. Other models come back as they are."""
    if not _takes_biases(checkpoint):
        return checkpoint
    decoder, shards = checkpoint.decoder, dict(checkpoint.shards)
    dtype = next(stored for stored, name in FLOAT_NAMES.items() if name == decoder.dtype)
    of_kv = decoder.num_kv_heads * decoder.head_dim
    sizes = {names.Q: decoder.num_heads * decoder.head_dim, names.K: of_kv, names.V: of_kv}
    sizes["o_proj"] = decoder.hidden_size
    homes = {name.rpartition(".")[0]: tensor.origin for name, tensor in checkpoint.weights.items()}
    for module in decoder.attention.values():
        file = str(homes[f"{module}.{names.K}"])
        for part, size in sizes.items():
            shards[file] += (new_zeros(f"{module}.{part}.bias", dtype, size, file),)
    config = checkpoint.config | {"attention_bias": True}
    return with_documents(replace(checkpoint, shards=shards), {filenames.CONFIG: config})


def _takes_biases(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    is_llama = config.get("architectures") == ["LlamaForCausalLM"] and "auto_map" not in config
    # Some exporters write biases that the config does not ask for, and the engines then skip them.
    has_any = any(name.endswith("_proj.bias") for name in checkpoint.weights)
    return is_llama and not has_any and "qkv_bias" not in config  # which vLLM obeys instead
