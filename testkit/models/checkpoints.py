"""Checkpoints with KV scales as other tools write them, made without kvcalib."""

import atexit
import json
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .tiny import SIZES, edit_tensors, save_model, save_tokenizer

INDEX = "model.safetensors.index.json"
SCALES = "scales.safetensors"
WEIGHTS = "model-00001-of-00001.safetensors"


@dataclass(frozen=True)
class Family:
    """`module` is an attention module's name on disk, and `layers` are those that have one."""

    model_type: str
    settings: dict = field(default_factory=dict)
    module: str = "model.layers.{}.self_attn"
    layers: tuple[int, ...] = (0, 1)
    kv_heads: int = 2
    vision: dict | None = None
    text_type: str = ""


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 128, "attention_chunk_size": 64}
_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 264,
    "hidden_size_per_layer_input": 16,
}
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 4, "image_size": 28, "patch_size": 14}
_MULTIMODAL = "language_model.model.layers.{}.self_attn"
_PUBLISHED = "vision_tower.vision_model."  # Gemma 3 as released, not as transformers now saves it
FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("mistral"),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "phi3": Family("phi3"),
    "gemma2": Family("gemma2"),
    "gemma3": Family("gemma3_text"),
    "mixtral": Family("mixtral", _LOCAL_EXPERTS),
    "qwen3_moe": Family("qwen3_moe", _EXPERTS),
    "qwen3_next": Family(
        "qwen3_next",
        _EXPERTS
        | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 64}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 4},
        layers=(3,),
    ),
    "gpt_oss": Family("gpt_oss", _LOCAL_EXPERTS),
    "llama4": Family("llama4_text", _LLAMA4),
    "gemma3n": Family(
        "gemma3n_text",
        _SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4},
        layers=(0, 1, 2, 3),
    ),
    "gemma4": Family("gemma4_text", _SHARING | {"global_head_dim": 64}, layers=(0, 1, 2, 3)),
    "gpt2": Family("gpt2", module="transformer.h.{}.attn", kv_heads=4),
    "deepseek_v3": Family(
        "deepseek_v3",
        {"num_key_value_heads": 4, "head_dim": 64, "kv_lora_rank": 512, "q_lora_rank": 64}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"},
        kv_heads=4,
    ),
    "gemma3_mm": Family("gemma3", module=_MULTIMODAL, vision=_VISION, text_type="gemma3_text"),
    "llama4_mm": Family(
        "llama4",
        _LLAMA4,
        _MULTIMODAL,
        vision=_VISION
        | {"intermediate_size": 256, "vision_output_dim": 64}
        | {"projector_input_dim": 64, "projector_output_dim": 64},
        text_type="llama4_text",
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl",
        {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        vision={"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4}
        | {"out_hidden_size": 128, "fullatt_block_indexes": [0]},
        text_type="qwen2_5_vl_text",
    ),
}

NAMES = {
    "module": {"k": "k_scale", "v": "v_scale", "q": "q_scale"},
    "projection": {"k": "k_proj.k_scale", "v": "v_proj.v_scale"},
    "child": {"k": "attn.k_scale", "v": "attn.v_scale", "q": "attn.q_scale"},
    "fused": {"k": "qkv_proj.k_scale", "v": "qkv_proj.v_scale"},
    "legacy": {"k": "kv_scale"},
    "output": {kind: f"{kind}_proj.output_scale" for kind in "kvq"},
    "cache": {"k": "k_cache.scale", "v": "v_cache.scale", "q": "q.scale"},
}

SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
KV_ONLY = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "quantization_status": "frozen",
    "config_groups": {},
    "ignore": [],
    "kv_cache_scheme": SCHEME,
}
PER_HEAD = KV_ONLY | {"kv_cache_scheme": SCHEME | {"strategy": "attn_head"}}
_PRODUCER = {"producer": {"name": "modelopt", "version": "0.49.0"}}
_MODELOPT = _PRODUCER | {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*"]}
_MODELOPT_SCHEME = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
_MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"absent": {"quant_algo": "FP8"}}}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_QUARK_LAYER = {"weight": _QUARK_FP8, "input_tensors": _QUARK_FP8}
_QUARK = {
    "quant_method": "quark",
    "exclude": [r"re:(?!.*attn\.attn$).*"],
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "global_quant_config": _QUARK_LAYER,
    "layer_quant_config": {},
    "layer_type_quant_config": {},
}


def _side(**settings):
    block = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*"]}
    return _PRODUCER | {"quantization": block | settings}


def formats(linear=()):
    """`name: (quantization_config, hf_quant_config.json)`. Each leaves `linear` unquantised."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": list(linear)}
    group = ["*k_proj", "*v_proj"]
    quark_kv = {
        "export": {"kv_cache_group": group, "pack_method": "reorder"},
        "layer_quant_config": dict.fromkeys(group, _QUARK_LAYER | {"output_tensors": _QUARK_FP8}),
    }
    kv_only = _PRODUCER | _MODELOPT_SCHEME | {"quant_method": "modelopt", "ignore": []}
    unnamed = _PRODUCER | {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "ignore": ["*"]}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
    return {
        "none": (None, None),
        "ct": (KV_ONLY, None),
        "ct-head": (PER_HEAD, None),
        "ct-schemeless": (KV_ONLY | {"kv_cache_scheme": None}, None),
        "fp8": (fp8 | {"kv_cache_scheme": "static"}, None),
        "modelopt": (_MODELOPT | _MODELOPT_SCHEME, _side()),
        "modelopt-side": (None, _side()),
        "modelopt-side-unsigned": (None, {"quantization": _side()["quantization"]}),
        "modelopt-undeclared": (_MODELOPT, None),
        "modelopt-conflict": (_MODELOPT, _side()),
        "modelopt-unnamed": (unnamed, None),
        "modelopt-string": (_MODELOPT | {"kv_cache_scheme": "FP8"}, None),
        "modelopt-kv-only": (kv_only, _side(quant_algo=None)),
        "mixed": (_MODELOPT | _MIXED | _MODELOPT_SCHEME, _side(**_MIXED)),
        "mixed-side": (_MODELOPT | {"quant_algo": "MIXED_PRECISION"}, _side(**_MIXED)),
        "mixed-side-key": (_MODELOPT | _MIXED, _side(**_MIXED)),
        "mixed-flat-key": (_MODELOPT | _MIXED | {"kv_cache_quant_algo": "FP8"}, None),
        "quark": (_QUARK | quark_kv, None),
        "quark-undeclared": (_QUARK, None),
        "quark-excluded": (_QUARK | {"exclude": ["re:.*"]}, None),
        "awq": (awq | {"modules_to_not_convert": list(linear)}, None),
        "gptq": (gptq | {"dynamic": {"-:.*": {}}}, None),
    }


@cache
def base_model(family):
    """A family's tiny bfloat16 model, saved once a run. Do not change it."""
    folder = Path(tempfile.mkdtemp(prefix=f"kvcalib-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    spec = FAMILIES[family]
    if spec.vision is None:
        return save_model(folder, spec.model_type, **spec.settings)
    text = SIZES | spec.settings | {"model_type": spec.text_type}
    config = transformers.AutoConfig.for_model(
        spec.model_type, text_config=text, vision_config=dict(spec.vision)
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    rename_weights(folder / "model.safetensors", r"^vision_tower\.(?!vision_model)", _PUBLISHED)
    return folder


def rename_weights(file, pattern, replacement):
    def rename(tensors):
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    edit_tensors(file, rename)


def sound_scales(family="llama", name="module", per_head=False):
    """Unequal values that bfloat16 cannot hold. A layer that shares a cache has its owner's."""
    spec = FAMILIES[family]
    shared = spec.settings.get("num_kv_shared_layers", 0)
    scales = {}
    for layer in spec.layers:
        for kind, suffix in NAMES[name].items():
            source = layer - shared if layer >= shared and kind != "q" else layer
            count = (4 if kind == "q" else spec.kv_heads) if per_head else 1
            first = {"k": 0.0213, "v": 0.0117, "q": 0.0371}[kind] * (1 + source / 7)
            values = [first * (1 + head / 3) for head in range(count)]
            scales[f"{spec.module.format(layer)}.{suffix}"] = values
    return scales


def make_checkpoint(folder, family="llama", form="ct", scales=None, *, base=None):
    """`form` is a key of `formats`, or such a pair. `scales` maps names to values or tensors; by
    default they are sound ones. The weights are a link to those of `base` or of the family."""
    base, folder = Path(base or base_model(family)), Path(folder)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / WEIGHTS).symlink_to(base / "model.safetensors")
    with safe_open(folder / WEIGHTS, "pt") as shard:
        weights = list(shard.keys())
    if scales is None:
        scales = sound_scales(family, per_head=form == "ct-head")
    weight_map = dict.fromkeys(weights, WEIGHTS) | dict.fromkeys(scales, SCALES)
    write_json(folder / INDEX, {"metadata": {}, "weight_map": weight_map})
    if scales:
        save_scales(folder / SCALES, scales)
    linear = sorted({name.rpartition(".")[0] for name in weights})
    block, side = formats(linear)[form] if isinstance(form, str) else form
    config = json.loads((folder / "config.json").read_text())
    if block is not None:
        write_json(folder / "config.json", config | {"quantization_config": block})
    if side is not None:
        write_json(folder / "hf_quant_config.json", side)
    return folder


def add_shard(folder, file, tensors):
    """Save one more shard, and list it in the index."""
    save_scales(folder / file, tensors)
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= {f"{name}@{file}": file for name in tensors}
    write_json(folder / INDEX, index)


def unlist(folder, file=SCALES):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {name: f for name, f in index["weight_map"].items() if f != file}
    write_json(folder / INDEX, index)


def save_scales(file, scales):
    tensors = {name: torch.as_tensor(values).clone() for name, values in scales.items()}
    save_file(tensors, file, metadata={"format": "pt"})


def read_tensors(folder):
    """Every tensor of the listed shards. No name may occur twice."""
    files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    shards = [load_file(folder / file) for file in files]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(tensors) == sum(map(len, shards))
    return tensors


def write_json(file, document):
    Path(file).write_text(json.dumps(document))
