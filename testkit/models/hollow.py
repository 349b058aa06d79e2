"""A checkpoint with a large model's layer and tensor count, and one value in each tensor."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 264,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "quantization_status": "frozen",
        "config_groups": {},
        "ignore": [],
        "kv_cache_scheme": {
            "type": "float",
            "num_bits": 8,
            "strategy": "tensor",
            "symmetric": True,
            "dynamic": False,
        },
    },
}


def write_hollow_checkpoint(folder: Path, layers: int, experts: int) -> None:
    """Each layer has a dense MLP, or `experts` of them."""
    mlps = [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]
    names = [f"{mlp}.{x}_proj.weight" for mlp in mlps for x in ("up", "down", "gate")]
    names += [f"self_attn.{x}_proj.weight" for x in "qkvo"]
    names += [f"self_attn.{x}_scale" for x in "qkv"]
    names += ["input_layernorm.weight", "post_attention_layernorm.weight"]
    half = np.array([0.5], np.float32)
    tensors = {f"model.layers.{layer}.{name}": half for layer in range(layers) for name in names}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
