"""Write a checkpoint of a published model's shape with random weights, and token ids to go with it.

python -m testkit.models.large SHAPE DIR [--layers N]
"""

import argparse
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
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
    # transformers' defaults are DeepSeek-V3's sizes. All but 3 of its 61 layers have experts.
    "deepseek-v3": (
        "deepseek_v3",
        {"first_k_dense_replace": 0, "max_position_embeddings": 163840, "topk_method": "noaux_tc"},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "smollm2-1.7b": (
        "llama",
        {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192}
        | {"vocab_size": 49152, "max_position_embeddings": 8192},
        None,
    ),
    # One layer in six has no window. Here it is one in four, so that a few layers include one.
    "gemma3-27b": (
        "gemma3_text",
        {"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
        | {"sliding_window": 1024, "sliding_window_pattern": 4, "query_pre_attn_scalar": 168},
        None,
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40960},
        None,
    ),
    "qwen3-next": ("qwen3_next", {"max_position_embeddings": 262144}, None),
}
_SHARD_BYTES = 1 << 30
_POOL_SIZE = 2**24 + 43  # odd, so that no two rows of a weight repeat
_FP8_SPREAD = 64.0


def write_model(shape: str, folder: Path, layers: int | None = None, **sizes: Any) -> None:
    model_type, settings, quantisation = SHAPES[shape]
    settings = settings | sizes | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("meta"):
        if model_type == "llama4":
            config = transformers.Llama4Config(text_config=settings)
            model = transformers.Llama4ForConditionalGeneration(config)
        else:
            config = transformers.AutoConfig.for_model(model_type, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config)
    shards: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    size = 0
    for name, tensor in _as_published(model):
        shards[f"model-{size // _SHARD_BYTES:05}.safetensors"][name] = tensor.shape
        size += tensor.nbytes // 2
    folder.mkdir(parents=True)
    with get_context("fork").Pool() as pool:
        write = partial(_write_shard, folder, quantisation)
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


def _as_published(model: Any) -> Iterator[tuple[str, Tensor]]:
    """With no second name for a tied weight, and each expert apart. Llama 4 publishes stacks."""
    for name, tensor in model.state_dict().items():
        if stack := re.fullmatch(r"(.*\.mlp\.experts)\.(\w+)_proj", name):
            linears = stack[2].split("_")
            for number, expert in enumerate(tensor):
                for linear, matrix in zip(linears, expert.chunk(len(linears)), strict=True):
                    yield f"{stack[1]}.{number}.{linear}_proj.weight", matrix
        elif name not in model.all_tied_weights_keys:
            yield name, tensor


def _write_shard(
    folder: Path, quantisation: dict[str, Any] | None, shard: tuple[str, dict[str, torch.Size]]
) -> dict[str, str]:
    torch.set_num_threads(1)
    tensors = {}
    for name, shape in shard[1].items():
        spread = 1.0 if "embed" in name or len(shape) == 1 else 0.7 * shape[1] ** -0.5
        if len(shape) == 1:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
        elif quantisation and "_proj" in name and not name.startswith(("vision", "multi_modal")):
            tensors[name] = _draw(name, shape, _FP8_SPREAD, torch.float8_e4m3fn)
            stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            if blocks := quantisation.get("weight_block_size"):
                grid = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
                tensors[f"{stem}weight_scale_inv"] = torch.full(grid, spread / _FP8_SPREAD)
            else:
                tensors[f"{stem}weight_scale"] = torch.tensor(spread / _FP8_SPREAD)
                tensors[f"{stem}input_scale"] = torch.tensor(16 / 448)
        else:
            tensors[name] = _draw(name, shape, spread, torch.bfloat16)
    save_file(tensors, folder / shard[0], metadata={"format": "pt"})
    return dict.fromkeys(tensors, shard[0])


def _draw(name: str, shape: torch.Size, spread: float, dtype: torch.dtype) -> Tensor:
    """From a place in the pool: drawing 70 billion numbers would take longer than the benchmark."""
    pool, start = _pool(spread, dtype), zlib.crc32(name.encode()) % _POOL_SIZE
    whole, rest = divmod(shape.numel(), _POOL_SIZE)
    pieces = [pool[start : start + size] for size in (*[_POOL_SIZE] * whole, rest)]
    return torch.cat(pieces).view(dtype).view(shape)


@cache
def _pool(spread: float, dtype: torch.dtype) -> Tensor:
    """Normal numbers twice over, as integers with their bits."""
    numbers = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0)) * spread
    bits = torch.int16 if dtype.itemsize == 2 else torch.uint8
    return numbers.clamp(-448, 448).to(dtype).view(bits).repeat(2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    write_model(options.shape, options.folder, options.layers)
