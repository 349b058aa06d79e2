"""A tiny model of each supported family, and what stock transformers computes with it."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.runtime.batches import make_batches
from kvcalib.runtime.compute import choose_compute
from kvcalib.runtime.job import Job

from . import tiny
from .tiny import SIZES, edit_tensors, save_tokenizer

WINDOW = 12
# The first three share a padded batch, and all but the last outrun every window and chunk.
ROWS = [np.random.default_rng(n).integers(1, 256, n, dtype=np.int32) for n in (70, 66, 58, 29, 3)]


@dataclass(frozen=True)
class Family:
    """`module` is an attention module's published name, and `layers` are those that have one.

    A multimodal family gives its outer config as `wrapper`. `rename` turns part of each name that
    transformers saves into the published one.
    """

    model_type: str
    settings: dict = field(default_factory=dict)
    module: str = "model.layers.{}.self_attn"
    layers: tuple[int, ...] = (0, 1)
    kv_sharing: dict[int, int] = field(default_factory=dict)
    wrapper: dict | None = None
    rename: tuple[str, str] | None = None


def heads(size, group):
    """A published head size, and query heads to a KV head. Two KV heads show a mix-up."""
    return {"head_dim": size, "num_attention_heads": 2 * group, "num_key_value_heads": 2}


ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ROPE |= {"original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0}
_YARN |= {"original_max_position_embeddings": 32, "beta_fast": 32.0, "beta_slow": 1.0}
_MROPE = {"rope_type": "default", "mrope_section": [16, 24, 24]}
_LLAMA4 = _LOCAL_EXPERTS | {
    **heads(128, 5),
    "num_experts_per_tok": 1,
    "num_hidden_layers": 3,
    "intermediate_size_mlp": 64,
    "attention_chunk_size": 16,
    "no_rope_layers": [1, 0, 1],
    "floor_scale": 8,
    "rope_parameters": _LLAMA3_ROPE,
}
_GEMMA = heads(256, 2) | ALTERNATING | {"query_pre_attn_scalar": 48}
_SHARING = {
    **heads(256, 4),
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 264,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 3.0,
}
_GEMMA4 = _SHARING | {"global_head_dim": 512, "pad_token_id": 0}
_SHARED = {"layers": (0, 1, 2, 3), "kv_sharing": {2: 0, 3: 1}}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "kv_lora_rank": 512,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_LLAMA4_VISION = _VISION | {"intermediate_size": 128, "vision_output_dim": 32}
_LLAMA4_VISION |= {"projector_input_dim": 32, "projector_output_dim": 32}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 128, "fullatt_block_indexes": [0]}
_QWEN_WIDTH = {"hidden_size": 14 * 128, "initializer_range": 0.015}  # it ignores `head_dim`
_PREFIXED = "language_model.model.layers.{}.self_attn"

FAMILIES = {
    "llama3": Family("llama", heads(128, 4) | {"rope_parameters": _LLAMA3_ROPE}),
    "llama4": Family("llama4_text", _LLAMA4 | {"interleave_moe_layer_step": 2}, layers=(0, 1, 2)),
    "llama4_multimodal": Family(
        "llama4_text",
        _LLAMA4,
        _PREFIXED,
        layers=(0, 1, 2),
        wrapper={"model_type": "llama4", "vision_config": _LLAMA4_VISION},
    ),
    "qwen2": Family("qwen2", heads(128, 7) | {"tie_word_embeddings": True}),
    "qwen3": Family("qwen3", heads(128, 4)),
    "qwen3_moe": Family("qwen3_moe", heads(128, 8) | EXPERTS),
    "qwen3_next": Family(
        "qwen3_next",
        heads(256, 8)
        | EXPERTS
        | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 32}
        | {"layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        layers=(2,),
    ),
    "mistral": Family("mistral", heads(128, 4) | {"sliding_window": WINDOW}),
    "mixtral": Family("mixtral", heads(128, 4) | _LOCAL_EXPERTS),
    "gemma2": Family(
        "gemma2", _GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}
    ),
    "gemma3": Family("gemma3_text", _GEMMA),
    "gemma3_multimodal": Family(
        "gemma3_text",
        _GEMMA,
        _PREFIXED,
        wrapper={"model_type": "gemma3", "vision_config": _VISION, "mm_tokens_per_image": 4},
        rename=("vision_tower.", "vision_tower.vision_model."),
    ),
    "gemma3n": Family(
        "gemma3n_text",
        _SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
        **_SHARED,
    ),
    "gemma4": Family("gemma4_text", _GEMMA4, **_SHARED),
    "gemma4_multimodal": Family(
        "gemma4_text",
        _GEMMA4,
        "model.language_model.layers.{}.self_attn",
        wrapper={"model_type": "gemma4", "vision_config": _VISION | {"num_key_value_heads": 2}},
        **_SHARED,
    ),
    "phi3": Family(
        "phi3", heads(128, 3) | {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}
    ),
    "gpt_oss": Family(
        "gpt_oss", heads(64, 8) | _LOCAL_EXPERTS | ALTERNATING | {"rope_parameters": _YARN}
    ),
    "deepseek_v3": Family("deepseek_v3", _DEEPSEEK, layers=(0, 1, 2)),
    "gpt2": Family("gpt2", {"n_head": 2}, module="transformer.h.{}.attn"),
    "gpt2_bare": Family("gpt2", {"n_head": 2}, module="h.{}.attn", rename=("transformer.", "")),
    "qwen2_5_vl": Family(
        "qwen2_5_vl_text",
        heads(128, 7) | _QWEN_WIDTH | {"rope_parameters": _MROPE},
        wrapper={"model_type": "qwen2_5_vl", "vision_config": _QWEN_VISION},
    ),
}


def save_family(folder, family, dtype=torch.float32, **overrides):
    settings = tiny.FAMILIES["gpt2"] if family.model_type == "gpt2" else SIZES
    settings = json.loads(json.dumps(settings | family.settings | overrides))
    settings["model_type"] = family.model_type
    if family.wrapper:
        settings = json.loads(json.dumps(family.wrapper)) | {"text_config": settings}
    config = transformers.AutoConfig.for_model(**settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _auto_class(config).from_config(config, dtype=dtype)
        enliven(model)
        _soften(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    if family.rename:
        edit_tensors(Path(folder) / "model.safetensors", lambda t: _rename(t, *family.rename))
    return Path(folder)


def save_rows(file, rows=ROWS):
    Path(file).write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
    return file


def load_stock(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    return _auto_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.no_grad()
def stock_logits(model, rows=ROWS, **options):
    """A row at a time, so that nothing is padded."""
    inputs = (torch.tensor(row)[None].long() for row in rows)
    return torch.cat([model(input_ids=ids, **options).logits[0] for ids in inputs])


def stock_run(model):
    """The logits, and `{layer: {"q": amax, ...}}`: K and V as they enter the model's own cache."""
    amax = {}

    def note(layer, **tensors):
        for kind, x in tensors.items():
            seen = amax.setdefault(layer, {})
            seen[kind] = max(seen.get(kind, 0), x.abs().max().item())

    def update(cache, k, v, layer, *args, **kwargs):
        note(layer, k=k, v=v)
        return own_update(cache, k, v, layer, *args, **kwargs)

    def eager(module, q, *args, **kwargs):
        note(module.layer_idx, q=q)
        return own_eager(module, q, *args, **kwargs)

    source = sys.modules[type(model).__module__]
    own_update, own_eager = transformers.Cache.update, source.eager_attention_forward
    with (
        mock.patch.object(transformers.Cache, "update", update),
        mock.patch.object(source, "eager_attention_forward", eager),
    ):
        return stock_logits(model), amax


def runner_logits(folder, rows=ROWS, device="cpu", trust_remote_code=False, dtype="float32"):
    """What kvcalib's runner computes without fp8, in the order of `stock_logits`."""
    checkpoint, found = open_checkpoint(folder), {}
    job = Job.open(checkpoint, choose_compute(checkpoint, device, dtype), trust_remote_code)
    with job.forward(make_batches(rows, 256), stage="", logits=True) as forward:
        for layer in forward.layers():
            for step in layer.steps():
                step.advance()
        for logits in forward.logits():
            places = zip(logits.rows.tolist(), logits.positions.tolist(), strict=True)
            found.update(zip(places, logits.streams[None].cpu(), strict=True))
    return torch.stack([found[place] for place in sorted(found)])


def recorded_layers(folder):
    record = json.loads((Path(folder) / "kvcalib.json").read_text())
    return {layer["layer"]: layer for layer in record["layers"]}


def _auto_class(config):
    multimodal = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if multimodal else 'CausalLM'}")


@torch.no_grad()
def enliven(model):
    """Fresh norms, biases, sinks and routers are constants, under which dropping one is unseen."""
    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):
            tensor.uniform_(1, 3)
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn(tensor.shape) * (0.2 if tensor.ndim == 1 else 0.05))


@torch.no_grad()
def _soften(model):
    """Gemma 3n and 4 leave the scores unscaled, so a fresh Q norm would attend to one key alone."""
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(module.head_dim**-0.5)


def _rename(tensors, old, new):
    for name in [name for name in tensors if name.startswith(old)]:
        if not (new and name.startswith(new)):
            tensors[new + name.removeprefix(old)] = tensors.pop(name)
