"""Models that people serve: their heads and their layout on disk, with everything else shrunk."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file

from survey.build import rename_as_published

from .families import ALTERNATING, EXPERTS, FAMILIES, Family, heads, save_family
from .quantise import MXFP4, quantise

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_MLA = {"num_key_value_heads": 4, "head_dim": 64, "kv_lora_rank": 512, "q_lora_rank": 128}
_MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK = _MLA | _ROUTED | {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | heads(256, 8) | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_GEMMA4 = ALTERNATING | heads(256, 2) | {"global_head_dim": 512, "pad_token_id": 0}
_GEMMA4 |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 0}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA4_MOE |= {"moe_intermediate_size": 32, "attention_k_eq_v": True}
_GEMMA4_MOE |= {"num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_QWEN4 |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}}
_OWN_CODE = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@dataclass(frozen=True)
class Served:
    """`form`, `only` and `apart` go to `quantise`. `config` replaces keys of the text's config."""

    family: Family
    form: object = None
    only: str = ""
    apart: bool = False
    config: dict = field(default_factory=dict)


def _wrapped(model_type, settings, wrapper, **vision):
    outer = {"model_type": wrapper, "vision_config": _VISION | vision}
    return Family(model_type, settings, wrapper=outer)


SERVED = {
    "minicpm3": Served(
        Family(
            "minicpm3",
            _MLA
            | {"kv_lora_rank": 256, "head_dim": 32, "qk_rope_head_dim": 32}
            | {"qk_nope_head_dim": 64, "v_head_dim": 64},
        )
    ),
    "lfm2-moe": Served(
        Family(
            "lfm2_moe",
            heads(64, 4)
            | EXPERTS
            | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
        )
    ),
    "kimi-k2.5": Served(
        _wrapped("deepseek_v3", _DEEPSEEK, "kimi_k25"), "ct-int4", r"\.experts\.", config=_OWN_CODE
    ),
    "kimi-k2": Served(Family("deepseek_v3", _DEEPSEEK), "fp8-block", config=_OWN_CODE),
    "llama4-scout": Served(
        FAMILIES["llama4_multimodal"],
        "ct-fp8-channel",
        r"^language_model.*feed_forward",
        apart=True,
    ),
    "gemma4-moe": Served(
        _wrapped("gemma4_text", _GEMMA4 | _GEMMA4_MOE, "gemma4", num_key_value_heads=2),
        "modelopt-nvfp4",
        r"\.experts\.",
        apart=True,
    ),
    "devstral": Served(
        _wrapped("ministral3", heads(128, 4), "mistral3", head_dim=16),
        "fp8-mistral",
        "language_model",
    ),
    "nemotron-3": Served(
        Family(
            "nemotron_h",
            _ROUTED
            | heads(128, 16)
            | {"layers_block_type": ["mamba", "attention", "moe"]}
            | {"mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
            | {"moe_shared_expert_intermediate_size": 32},
        )
    ),
    "mimo-v2-flash": Served(
        Family("mimo_v2_flash", _ROUTED | ALTERNATING | heads(192, 16) | {"v_head_dim": 128}),
        "fp8-block",
    ),
    "gemma4": Served(Family("gemma4_text", _GEMMA4)),
    "kimi-linear": Served(
        Family(
            "kimi_linear",
            _MLA
            | _HYBRID
            | {"q_lora_rank": None, "linear_num_heads": 2, "num_experts": 4}
            | {"num_experts_per_token": 2, "moe_intermediate_size": 32},
        )
    ),
    "qwen4": Served(Family("qwen4_exp_text", _DELTA | EXPERTS | _QWEN4)),
    "gpt-oss": Served(FAMILIES["gpt_oss"], MXFP4),
    "qwen3-awq": Served(FAMILIES["qwen3"], "awq"),
    "qwen3-gptq": Served(FAMILIES["qwen3"], "gptq"),
    "glm-5": Served(Family("glm_moe_dsa", _DEEPSEEK | _INDEXER)),
    "deepseek-v3.2": Served(Family("deepseek_v32", _DEEPSEEK | _INDEXER)),
    "deepseek-v4": Served(
        Family(
            "deepseek_v4",
            _ROUTED
            | _INDEXER
            | {"head_dim": 512, "num_key_value_heads": 1, "q_lora_rank": 32}
            | {"o_groups": 2, "o_lora_rank": 32},
        )
    ),
    "qwen3.5": Served(
        _wrapped("qwen3_5_text", _DELTA, "qwen3_5", depth=1, num_heads=2, out_hidden_size=128)
    ),
    "gemma3-multimodal": Served(FAMILIES["gemma3_multimodal"]),
}


def save_served(folder, served):
    """One of `SERVED` by its name, or another."""
    served = SERVED[served] if isinstance(served, str) else served
    base = save_family(folder / "base", served.family, torch.bfloat16)
    saved = json.loads((base / "config.json").read_text())
    published = saved["architectures"][0].replace("Kimi_K25", "KimiK25")
    rename_as_published(base, saved["model_type"], published)
    if served.form is None:
        return base
    model = quantise(base, folder, served.form, served.only, served.apart).folder
    tensors = load_file(model / "model.safetensors")
    plain = [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dtype == torch.bfloat16
    ]
    config = json.loads((model / "config.json").read_text())
    if served.only:
        config["quantization_config"]["ignore"] = plain
    if served.config:  # Kimi keeps its quantisation config beside these
        quantisation = {"quantization_config": config.pop("quantization_config")}
        config.get("text_config", config).update(served.config | quantisation)
    (model / "config.json").write_text(json.dumps(config))
    if (file := model / "hf_quant_config.json").exists():
        side = json.loads(file.read_text())
        side["quantization"]["exclude_modules"] = plain
        file.write_text(json.dumps(side))
    return model
