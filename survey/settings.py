"""Where what transformers saves by default differs from a model type's published checkpoints."""

from typing import Any

_HEAD = {"head_dim": 128}
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 16, "conv_dim": 2560, "block_dim": 2560}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_GLM4V = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}

# Config keys, by model type. Engines read some that transformers has no use for.
PUBLISHED: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "bloom": {"hidden_size": 1024, "n_head": 16},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [24, 20, 20]}},
        "logit_scale": 1.0,
    },
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dory": {"num_hidden_layers": 2, "n_input_layers": 0, "n_recurrent_layers": 2}
    | {"n_output_layers": 0, "layer_types": ["full_attention", "mlp"]},
    "emu3": {"vocabulary_map": {"<image>": 260, "<|extra_200|>": 261}},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision", "num_hidden_layers": 1}},
    "glm4_moe": _HEAD,
    "glm4_moe_lite": _DEEPSEEK,
    "glm4v_moe_text": _HEAD | {"use_qk_norm": False},
    "glm4v_text": _GLM4V,
    "glm_moe_dsa": _DEEPSEEK,
    "granite4_vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl_text": _HEAD | {"rope_parameters": _ROPE | {"mrope_section": [16, 16, 16, 16]}},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True},
    "lfm2": _LFM2 | {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": _LFM2,
    "mamba2": {"hidden_size": 256, "num_heads": 8, "num_hidden_layers": 2},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "ministral": _HEAD,
    "molmo2": {"adapter_config": {"vision_feature_layer": [0]}},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen4_exp_text": _INDEXER | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}},
    "step3p5": {"sliding_window": 512},
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"]}
    | {"hybrid_layer_ids": [0, 1], "mamba_headdim": 40, "attention_hidden_size": 320},
}


def as_published(model_type: str, name: str, tensor: Any) -> tuple[str, Any]:
    """A tensor that transformers has saved."""
    if model_type == "kimi_k25":
        name = name.replace("model.blocks.", "model.layers.").removeprefix("model.")
    if model_type == "nemotron_h":
        name = name.replace(".embedding.", ".embeddings.")
    if model_type == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.mT
    return name, tensor.contiguous()
