"""Write a checkpoint of a published model's shape with random weights, and token ids to go with it.

python -m testkit.models.large {8b,70b-fp8,scout-modelopt} DIR [--layers N]
"""

import argparse
import json
import re
import zlib
from collections import defaultdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from .tiny import save_tokenizer

_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_LLAMA |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}
_STATIC = {"type": "float", "num_bits": 8, "dynamic": False}
SHAPES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "8b": (
        "llama",
        _LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
        None,
    ),
    "70b-fp8": (
        "llama",
        _LLAMA
        | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
        | {"num_attention_heads": 64},
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    # transformers' defaults for Llama 4 are Scout's sizes.
    "scout-modelopt": (
        "llama4",
        {"num_hidden_layers": 48},
        {
            "quant_method": "modelopt",
            "quant_algo": "FP8",
            "producer": {"name": "modelopt", "version": "0.49.0"},
            "ignore": ["*lm_head", "*feed_forward.router", "vision_model*", "multi_modal*"],
            "config_groups": {
                "group_0": {"weights": _STATIC, "input_activations": _STATIC, "targets": ["Linear"]}
            },
        },
    ),
}
_POOL_SIZE = 2**24 + 43  # odd, so that no two rows of a weight repeat
_FP8_SPREAD = 64.0


def write_model(shape: str, folder: Path, layers: int | None = None, **sizes: Any) -> None:
    model_type, settings, quantisation = SHAPES[shape]
    settings = settings | sizes | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("meta"):
        if model_type == "llama":
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
        else:
            config = transformers.Llama4Config(text_config=settings)
            model = transformers.Llama4ForConditionalGeneration(config)
    shards: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for name, tensor in model.state_dict().items():
        layer = re.search(r"(?<!vision_)model\.layers\.(\d+)", name)
        text = layer and not name.startswith("vision")
        shards[f"model-{int(layer[1]) + 1 if text else 0:05}.safetensors"][name] = tensor.shape
    folder.mkdir(parents=True)
    with get_context("fork").Pool() as pool:
        write = partial(_write_shard, folder, quantisation is not None)
        weight_map = {k: v for part in pool.map(write, shards.items(), 1) for k, v in part.items()}
    document = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "dtype": "bfloat16",
    }
    document |= {"quantization_config": quantisation} if quantisation else {}
    (folder / "config.json").write_text(json.dumps(document))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_tokenizer(folder)


def write_rows(file: Path, rows: int, length: int, vocab_size: int = 128000) -> None:
    ids = np.random.default_rng(0).integers(vocab_size, size=(rows, length))
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))


def _write_shard(
    folder: Path, quantised: bool, shard: tuple[str, dict[str, torch.Size]]
) -> dict[str, str]:
    torch.set_num_threads(1)
    tensors = {}
    for name, shape in shard[1].items():
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        pool = torch.randn(min(_POOL_SIZE, shape.numel()), generator=random)
        fan_in = shape[1] if len(shape) > 1 else 1
        spread = 1.0 if "embed" in name else 0.7 * fan_in**-0.5
        if len(shape) == 1:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
        elif quantised and "_proj" in name and not name.startswith(("vision", "multi_modal")):
            tensors[name] = _tile((pool * _FP8_SPREAD).clamp(-448, 448), torch.float8_e4m3fn, shape)
            stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            tensors[f"{stem}weight_scale"] = torch.tensor(spread / _FP8_SPREAD)
            tensors[f"{stem}input_scale"] = torch.tensor(16 / 448)
        else:
            tensors[name] = _tile(pool * spread, torch.bfloat16, shape)
    save_file(tensors, folder / shard[0], metadata={"format": "pt"})
    return dict.fromkeys(tensors, shard[0])


def _tile(pool: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """Drawing 70 billion numbers would take longer than the benchmark."""
    copies = -(-shape.numel() // len(pool))
    return pool.to(dtype).view(torch.uint8).repeat(copies).view(dtype)[: shape.numel()].view(shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    write_model(options.shape, options.folder, options.layers)
