"""A checkpoint with a large model's layer and tensor count, and one value in each tensor."""

import json

import numpy as np
from safetensors.numpy import save_file

from . import checkpoints as ck


def write_hollow_checkpoint(folder, layers, experts):
    """Each layer has a dense MLP, or `experts` of them."""
    mlps = [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]
    names = [f"{mlp}.{x}_proj.weight" for mlp in mlps for x in ("up", "down", "gate")]
    names += [f"self_attn.{x}_proj.weight" for x in "qkvo"]
    names += [f"self_attn.{x}_scale" for x in "qkv"]
    names += ["input_layernorm.weight", "post_attention_layernorm.weight"]
    half = np.array([0.5], np.float32)
    tensors = {f"model.layers.{layer}.{name}": half for layer in range(layers) for name in names}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((ck.base_model("llama") / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "quantization_config": ck.KV_ONLY}
    ck.write_json(folder / "config.json", config)
