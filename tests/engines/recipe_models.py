"""Tiny models that recipes' lines fit: with the published context, and heads for eight ranks."""

from dataclasses import replace

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from testkit.models import checkpoints as ck
from testkit.models.families import EXPERTS, FAMILIES, Family
from testkit.models.served import SERVED, Served, save_served
from testkit.models.tiny import edit_json, edit_tensors

_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 8}
_QWEN_VISION |= {"out_hidden_size": 128, "deepstack_visual_indexes": [0]}
_QWEN3_VL = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
_QWEN3_5 = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
_QWEN3_5 |= {"mrope_interleaved": True, "partial_rotary_factor": 0.25}


def _model(served, context, **settings):
    served = served if isinstance(served, Served) else Served(served)
    sizes = {"max_position_embeddings": context, "num_attention_heads": 8}
    family = replace(served.family, settings=served.family.settings | sizes | settings)
    return replace(served, family=family)


def _qwen(model_type, settings):
    wrapper = {"model_type": model_type, "vision_config": _QWEN_VISION}
    return Family(f"{model_type}_text", settings | EXPERTS, wrapper=wrapper)


MODELS = {
    "deepseek-v3": _model(replace(SERVED["kimi-k2"], config={}), 163_840, num_key_value_heads=8),
    "deepseek-v3.2": _model(SERVED["deepseek-v3.2"], 163_840, num_key_value_heads=8),
    "gemma-4": _model(replace(SERVED["gemma4-moe"], form=None), 262_144),
    "glm-4.5": _model(Family("glm4_moe", _ROUTED), 131_072, head_dim=128),
    "glm-5": _model(SERVED["glm-5"], 202_752, num_key_value_heads=8),
    "gpt-oss": _model(SERVED["gpt-oss"], 131_072),
    "llama-3": _model(FAMILIES["llama3"], 131_072),
    "llama-4": _model(FAMILIES["llama4_multimodal"], 1_048_576),
    "minimax-m2": _model(Family("minimax_m2"), 196_608, head_dim=128, num_local_experts=8),
    "ministral-3": _model(SERVED["devstral"], 262_144),
    "nemotron-3": _model(SERVED["nemotron-3"], 262_144),
    "qwen2.5-vl": _model(FAMILIES["qwen2_5_vl"], 128_000, hidden_size=1024),
    "qwen3": _model(FAMILIES["qwen3"], 40_960, rope_theta=1e6),
    "qwen3-moe": _model(FAMILIES["qwen3_moe"], 262_144),
    "qwen3-next": _model(FAMILIES["qwen3_next"], 262_144, full_attention_interval=3),
    "qwen3-vl": _model(_qwen("qwen3_vl_moe", {"head_dim": 128}), 262_144, rope_scaling=_QWEN3_VL),
    "qwen3.5": _model(
        _qwen("qwen3_5_moe", SERVED["qwen3.5"].family.settings), 262_144, rope_scaling=_QWEN3_5
    ),
}
# Where the published checkpoint has its MTP layer, which transformers does not build.
_MTP_LAYERS = {
    "deepseek-v3": "model.layers.2",
    "glm-4.5": "model.layers.2",
    "glm-5": "model.layers.2",
    "qwen3-next": "mtp.layers.0",
    "qwen3.5": "mtp.layers.0",
}


def save_source(folder, name):
    source = save_served(folder, MODELS[name])
    if mtp := _MTP_LAYERS.get(name):
        *_, module = open_checkpoint(source).decoder.attention.values()

        def add_layer(tensors):
            own = (name for name in list(tensors) if name.startswith(module))
            tensors |= {n.replace(module, f"{mtp}.self_attn"): tensors[n].clone() for n in own}

        edit_tensors(source / "model.safetensors", add_layer)
        edit_json(source / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    return source


def with_scales(source, folder, engine):
    """As kvcalib writes them for this engine. MXFP4 weights have no place for them."""
    modules = open_checkpoint(source).decoder.attention.values()
    scales = {f"{module}.{kind}_scale": [0.02] for module in modules for kind in "qkv"}
    donor = ck.make_checkpoint(folder / "donor", form="none", scales=scales, base=source)
    try:
        return kvcalib.apply(donor, source, folder / "out", engine=engine).output
    except kvcalib.KvcalibError:
        assert open_checkpoint(source).decoder.model_type == "gpt_oss"
        return source
