"""Checkpoints of a few kilobytes that no model runs, for tests that write hundreds of them."""

import json
import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from testkit.models.checkpoints import INDEX, KV_ONLY, write_json

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 256,
    "head_dim": 64,
    "vocab_size": 16,
    "max_position_embeddings": 512,
}
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
SCALES = "model-kv-scales.safetensors"


def weights(layer):
    values = np.random.default_rng(layer).normal(size=(4, 4, 8)).astype(ml_dtypes.bfloat16)
    names = (f"model.layers.{layer}.self_attn.{kind}_proj.weight" for kind in "qkvo")
    return dict(zip(names, values, strict=True))


def scales(value):
    return {
        f"model.layers.{layer}.self_attn.{kind}_scale": np.array([value], np.float32)
        for layer in (0, 1)
        for kind in "kv"
    }


def save(folder, shards, config=CONFIG, index=True):
    folder.mkdir(parents=True)
    for file, tensors in shards.items():
        save_file(tensors, folder / file, metadata={"format": "pt", "owner": "tests"})
    if index:
        weight_map = {name: file for file, tensors in shards.items() for name in tensors}
        write_json(folder / INDEX, {"metadata": {}, "weight_map": weight_map})
    write_json(folder / "config.json", config)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def calibrated(folder, value=0.25):
    """The first shard can be linked. The second holds the scales, so it must be rewritten."""
    shards = {FIRST: weights(0), SECOND: weights(1) | scales(value)}
    return save(folder, shards, CONFIG | {"quantization_config": KV_ONLY})


def lone(folder):
    return save(folder, {"model.safetensors": weights(0) | weights(1)}, index=False)


def save_sparse(file, shapes):
    """A shard of bfloat16 zeros that takes no disk space. Returns where its weights start."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    save_raw(file, header)
    start = file.stat().st_size
    os.truncate(file, start + end)
    return start


def save_raw(file, header, data=b""):
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_raw(file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def contents(folder):
    """Every entry under a folder: a link's target, a file's bytes. None if there is no folder."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

    if not Path(folder).exists():
        return None
    return {str(path.relative_to(folder)): content(path) for path in Path(folder).rglob("*")}


def k_scale(result):
    return result.engines["vllm"].layers[0].k_scale[0]
