"""Small checkpoints that differ in architecture, format, tensor names, fault and launch.

Each holds its config, its scales, and of the weights only each layer's query projection. SGLang
builds the whole model from the config and does not ask for the rest.
"""

import copy
import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.edit import with_documents
from kvcalib.engines.launch import Launch

WIDTH = 256
DENSE = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MOE = DENSE | {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
QWEN_MOE = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 256}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LOCAL = DENSE | {"num_local_experts": 4, "num_experts_per_tok": 1}
HYBRID = QWEN_MOE | {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
MLA = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 32,
    "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128},
}
GEMMA4 = DENSE | {
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}
GEMMA4_SHARED = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": GEMMA4["layer_types"] * 2,
    "num_kv_shared_layers": 2,
}
LLAMA4 = LOCAL | {"intermediate_size_mlp": 512}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
VIT = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "patch_size": 14}
VIT |= {"num_attention_heads": 4, "image_size": 28}
QWEN_VIT = {"depth": 1, "hidden_size": 256, "intermediate_size": 512, "num_heads": 4}
QWEN_VIT |= {"out_hidden_size": WIDTH}


@dataclass(frozen=True)
class Model:
    architecture: str
    config: dict
    module: str = "model.layers.{}.self_attn"
    layers: tuple[int, ...] = (0, 1)
    projection: str = "q_proj"
    outputs: int = WIDTH


def _text(architecture, model_type, sizes=DENSE, **layout):
    return Model(architecture, {"model_type": model_type, **sizes}, **layout)


def _multimodal(architecture, model_type, text_type, sizes, vision, module, **layout):
    config = {"model_type": model_type, "vision_config": vision}
    config["text_config"] = {"model_type": text_type, **sizes}
    return Model(architecture, config, module + ".layers.{}.self_attn", **layout)


_GPT2 = {"vocab_size": 128, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 256}
_GATED = {"layers": (1, 3), "outputs": 2 * WIDTH}
_NESTED, _OUTER = "model.language_model", "language_model.model"
MODELS = {
    "llama": _text("LlamaForCausalLM", "llama"),
    "mistral": _text("MistralForCausalLM", "mistral"),
    "phi3": _text("Phi3ForCausalLM", "phi3", projection="qkv_proj", outputs=2 * WIDTH),
    "qwen2": _text("Qwen2ForCausalLM", "qwen2"),
    "qwen2_moe": _text("Qwen2MoeForCausalLM", "qwen2_moe", QWEN_MOE),
    "qwen3": _text("Qwen3ForCausalLM", "qwen3"),
    "qwen3_moe": _text("Qwen3MoeForCausalLM", "qwen3_moe", QWEN_MOE),
    "qwen3_next": _text("Qwen3NextForCausalLM", "qwen3_next", HYBRID, **_GATED),
    "mixtral": _text("MixtralForCausalLM", "mixtral", LOCAL),
    "gemma": _text("GemmaForCausalLM", "gemma"),
    "gemma2": _text("Gemma2ForCausalLM", "gemma2", DENSE | {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma3": _text("Gemma3ForCausalLM", "gemma3_text"),
    "gemma4": _text("Gemma4ForCausalLM", "gemma4_text", GEMMA4),
    "gemma4_shared": _text("Gemma4ForCausalLM", "gemma4_text", GEMMA4_SHARED, layers=(0, 1, 2, 3)),
    "glm4": _text("Glm4ForCausalLM", "glm4"),
    "glm4_moe": _text("Glm4MoeForCausalLM", "glm4_moe", ROUTED),
    "granite": _text("GraniteForCausalLM", "granite"),
    "olmo2": _text("Olmo2ForCausalLM", "olmo2"),
    "gpt_oss": _text("GptOssForCausalLM", "gpt_oss", LOCAL),
    "llama4": _text("Llama4ForCausalLM", "llama4_text", LLAMA4),
    "deepseek_v2": _text("DeepseekV2ForCausalLM", "deepseek_v2", MLA),
    "deepseek_v3": _text("DeepseekV3ForCausalLM", "deepseek_v3", MLA),
    "gpt2": _text(
        "GPT2LMHeadModel", "gpt2", _GPT2, module="h.{}.attn", projection="c_attn", outputs=3 * WIDTH
    ),
    "qwen2_5_vl": _multimodal(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        "qwen2_5_vl_text",
        DENSE | {"rope_parameters": MROPE},
        QWEN_VIT,
        "model",
    ),
    "qwen3_5": _multimodal(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        "qwen3_5_text",
        HYBRID | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}},
        QWEN_VIT,
        _NESTED,
        **_GATED,
    ),
    "qwen3_5_moe": _multimodal(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        HYBRID | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}},
        QWEN_VIT,
        _NESTED,
        **_GATED,
    ),
    "gemma3_mm": _multimodal(
        "Gemma3ForConditionalGeneration", "gemma3", "gemma3_text", DENSE, VIT, _OUTER
    ),
    "gemma4_mm": _multimodal(
        "Gemma4ForConditionalGeneration", "gemma4", "gemma4_text", GEMMA4, VIT, _NESTED
    ),
    "llama4_mm": _multimodal(
        "Llama4ForConditionalGeneration", "llama4", "llama4_text", LLAMA4, VIT, _OUTER
    ),
}

NAMES = {
    "none": {},
    "module": {"k": "k_scale", "v": "v_scale"},
    "projection": {"k": "k_proj.k_scale", "v": "v_proj.v_scale"},
    "child": {"k": "attn.k_scale", "v": "attn.v_scale"},
    "fused": {"k": "qkv_proj.k_scale", "v": "qkv_proj.v_scale"},
    "single": {"k": "kv_scale"},
    "output": {"k": "k_proj.output_scale", "v": "v_proj.output_scale"},
    "mqa": {"k": "attn_mqa.k_scale", "v": "attn_mqa.v_scale"},
    "q": {"q": "q_scale"},
    "q-child": {"q": "attn.q_scale"},
    "q-output": {"q": "q_proj.output_scale"},
    "prob": {"q": "prob_output_scale"},
    "zero-point": {"q": "k_zero_point"},
}

FP8 = {"type": "float", "num_bits": 8}
TENSOR = FP8 | {"strategy": "tensor", "symmetric": True, "dynamic": False}
KV_ONLY = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
KV_ONLY |= {"ignore": [], "kv_cache_scheme": TENSOR}
_W8A8 = {"targets": ["Linear"], "weights": TENSOR | {"strategy": "channel"}}
_W8A8["input_activations"] = TENSOR | {"strategy": "token", "dynamic": True}
W8A8 = KV_ONLY | {"format": "float-quantized", "config_groups": {"group_0": _W8A8}}
AUTO_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
PRODUCER = {"producer": {"name": "modelopt", "version": "0.49.0"}}
MODELOPT = PRODUCER | {"quant_method": "modelopt", "ignore": ["lm_head"]}
_LAYERS = {"quantized_layers": {"model.layers.0.mlp.down_proj": {"quant_algo": "NVFP4"}}}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}


def _side(algo, kv="FP8", **more):
    block = {"quant_algo": algo, "kv_cache_quant_algo": kv, "exclude_modules": ["lm_head"]}
    return PRODUCER | {"quantization": block | more}


def _quark(output=_QUARK_FP8, group=("*k_proj", "*v_proj")):
    linear = {"weight": _QUARK_FP8, "input_tensors": _QUARK_FP8, "output_tensors": None}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": list(group), "pack_method": "reorder"},
        "global_quant_config": linear,
        "layer_quant_config": {name: linear | {"output_tensors": output} for name in group},
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
    }


# The block for config.json, and hf_quant_config.json.
FORMATS = {
    "plain": (None, None),
    "ct": (KV_ONLY, None),
    "ct-legacy": (KV_ONLY, None),
    "ct-nested": (KV_ONLY, None),
    "ct-and-side": (KV_ONLY, _side(None)),
    "ct-undeclared": (KV_ONLY | {"kv_cache_scheme": None}, None),
    "ct-head": (KV_ONLY | {"kv_cache_scheme": TENSOR | {"strategy": "attn_head"}}, None),
    "ct-no-strategy": (KV_ONLY | {"kv_cache_scheme": FP8}, None),
    "ct-terse": (KV_ONLY | {"kv_cache_scheme": FP8 | {"strategy": "tensor"}}, None),
    "ct-dynamic": (KV_ONLY | {"kv_cache_scheme": TENSOR | {"dynamic": True}}, None),
    "ct-asymmetric": (KV_ONLY | {"kv_cache_scheme": TENSOR | {"symmetric": False}}, None),
    "ct-int": (KV_ONLY | {"kv_cache_scheme": TENSOR | {"type": "int"}}, None),
    "ct-string": (KV_ONLY | {"kv_cache_scheme": "FP8"}, None),
    "ct-null-groups": (KV_ONLY | {"config_groups": None}, None),
    "ct-w8a8": (W8A8, None),
    "fp8": (AUTO_FP8 | {"kv_cache_quant_algo": "FP8"}, None),
    "fp8-undeclared": (AUTO_FP8, None),
    "fp8-static": (AUTO_FP8 | {"activation_scheme": "static", "kv_cache_scheme": "static"}, None),
    "fp8-no-activations": ({"quant_method": "fp8"}, None),
    "modelopt": (MODELOPT | {"quant_algo": "FP8", "kv_cache_scheme": FP8}, _side("FP8")),
    "modelopt-side": (None, _side("FP8")),
    "modelopt-side-undeclared": (None, _side("FP8", None)),
    "modelopt-side-anonymous": (None, {"quantization": _side("FP8")["quantization"]}),
    "modelopt-side-declares": (MODELOPT | {"quant_algo": "FP8"}, _side("FP8")),
    "modelopt-inline": (MODELOPT | {"quant_algo": "FP8", "kv_cache_scheme": FP8}, None),
    "modelopt-0.31": (PRODUCER | {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, None),
    "modelopt-kv-only": (MODELOPT | {"kv_cache_scheme": FP8}, _side(None)),
    "modelopt-kv-only-side": (None, _side(None)),
    "nvfp4": (MODELOPT | {"quant_algo": "NVFP4", "kv_cache_scheme": FP8}, None),
    "nvfp4-string": (MODELOPT | {"quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}, None),
    "nvfp4-undeclared": (MODELOPT | {"quant_algo": "NVFP4"}, None),
    "nvfp4-side": (None, _side("NVFP4", group_size=16)),
    "mixed": (
        MODELOPT | {"quant_algo": "MIXED_PRECISION"} | _LAYERS,
        _side("MIXED_PRECISION", **_LAYERS),
    ),
    "mixed-undeclared": (MODELOPT | {"quant_algo": "MIXED_PRECISION"} | _LAYERS, None),
    "quark": (_quark(), None),
    "quark-undeclared": (_quark(group=()), None),
    "quark-channel": (_quark(_QUARK_FP8 | {"qscheme": "per_channel"}), None),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, None),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True},
        None,
    ),
    "no-method": ({"kv_cache_scheme": TENSOR}, None),
    "unknown-method": ({"quant_method": "hqq"}, None),
}
FP8_WEIGHTS = ("ct-w8a8", "fp8", "modelopt", "quark")

# What becomes of the last layer's K and V scales; None removes one.
VALUE_FAULTS = {
    "no-k": {"k": None},
    "no-v": {"v": None},
    "no-layer": {"k": None, "v": None},
    "zero": {"k": [0.0], "v": [0.0]},
    "negative-v": {"v": [-0.5]},
    "nan-k": {"k": [np.nan]},
    "nan-v": {"v": [np.nan]},
    "infinite": {"k": [np.inf]},
    "per-head": {"k": [[[0.25]], [[0.5]]], "v": [[[0.125]], [[0.75]]]},
    "scalar": {"k": 0.25, "v": 0.125},
    "matrix": {"k": [[0.25]], "v": [[0.125]]},
}
FILE_FAULTS = ("unlisted", "no-index", "ones", "bf16", "float32-model", "16-bit-weights")

# What becomes of the --quantization-param-path file.
SIDE_FAULTS = {
    "sound": lambda file, ranks: None,
    "model-type": lambda file, ranks: file.update(model_type="other"),
    "no-model-type": lambda file, ranks: file.pop("model_type"),
    "dtype": lambda file, ranks: file["kv_cache"].update(dtype="float8_e5m2"),
    "extra-rank": lambda file, ranks: ranks.update({str(len(ranks)): ranks["0"]}),
    "no-layer": lambda file, ranks: ranks["0"].pop("1"),
    "renumbered": lambda file, ranks: ranks["0"].update({"7": ranks["0"].pop("1")}),
    "text": lambda file, ranks: ranks["0"].update({"1": "0.5"}),
    "null": lambda file, ranks: ranks["0"].update({"1": None}),
    "zero": lambda file, ranks: ranks["0"].update({"1": 0}),
    "small": lambda file, ranks: ranks["0"].update({"1": 0.001}),
    "one": lambda file, ranks: ranks["0"].update({"1": 1}),
}


def scale(kind, layer):
    """Distinct for every kind and layer, and never 1."""
    return float(np.float32({"q": 0.07, "k": 0.05, "v": 0.011}[kind] * (layer + 1)))


@dataclass(frozen=True)
class Case:
    """`names` joins keys of NAMES with `+`. `side` is a key of SIDE_FAULTS, or None for no file."""

    model: str = "llama"
    format: str = "ct"
    names: str = "module"
    fault: str | None = None
    side: str | None = None
    dtype: str | None = None
    tp: int = 1
    backend: str | None = None

    @property
    def launch(self):
        return Launch(kv_cache_dtype=self.dtype, backend=self.backend, tp=self.tp)

    def __str__(self):
        parts = [self.model, self.format, self.names, self.fault, self.side and f"file-{self.side}"]
        return ",".join(filter(None, [*parts, self.dtype, self.backend, f"tp{self.tp}"]))


def build(case, folder):
    folder.mkdir(parents=True)
    model = MODELS[case.model]
    shards = {"model-1.safetensors": _weights(case, model)}
    if scales := _scales(case, model):
        shards[filenames.SCALE_SHARD] = scales
    for file, tensors in shards.items():
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if case.fault == "unlisted":
        del shards[filenames.SCALE_SHARD]
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    documents = {
        filenames.CONFIG: _config(case, model),
        filenames.SIDE_CONFIG: FORMATS[case.format][1],
        filenames.INDEX: None if case.fault == "no-index" else index,
        filenames.SGLANG_SCALES.get(case.tp): case.side and _scale_file(case, model),
    }
    for file, document in documents.items():
        if document is not None:
            (folder / file).write_text(json.dumps(document))
    return folder


def _config(case, model):
    dtype = "float32" if case.fault == "float32-model" else "bfloat16"
    config = copy.deepcopy(model.config) | {"architectures": [model.architecture], "dtype": dtype}
    if (block := FORMATS[case.format][0]) is not None:
        holder = config.get("text_config", config) if case.format == "ct-nested" else config
        holder["compression_config" if case.format == "ct-legacy" else "quantization_config"] = (
            block
        )
    return config


def _weights(case, model):
    name, shape, dtype = "weight", (model.outputs, WIDTH), np.float16
    if case.format == "awq":
        name, shape, dtype = "qweight", (WIDTH, model.outputs // 8), np.int32
    elif case.format == "gptq":
        name, shape, dtype = "qweight", (WIDTH // 8, model.outputs), np.int32
    elif case.format.startswith("nvfp4"):
        shape, dtype = (model.outputs, WIDTH // 2), np.uint8
    elif case.format.startswith(FP8_WEIGHTS) and "kv-only" not in case.format:
        dtype = np.float16 if case.fault == "16-bit-weights" else ml_dtypes.float8_e4m3fn
    if case.model == "gpt2":
        shape = shape[::-1]
    tensors = {name: np.zeros(shape, dtype)}
    if dtype is ml_dtypes.float8_e4m3fn:
        rows = (model.outputs, 1) if case.format == "ct-w8a8" else ()
        tensors["weight_scale"] = np.full(rows, 0.5, np.float32)
        if case.format.startswith(("fp8-static", "modelopt", "quark")):
            tensors["input_scale"] = np.array(0.5, np.float32)
    return {
        f"{model.module.format(layer)}.{model.projection}.{role}": tensor
        for layer in model.layers
        for role, tensor in tensors.items()
    }


def _scales(case, model):
    dtype = ml_dtypes.bfloat16 if case.fault == "bf16" else np.float32
    tensors = {}
    for layer in model.layers:
        changes = VALUE_FAULTS.get(case.fault, {}) if layer == model.layers[-1] else {}
        for names in case.names.split("+"):
            for kind, suffix in NAMES[names].items():
                value = changes.get(kind, [1.0 if case.fault == "ones" else scale(kind, layer)])
                if value is not None:
                    tensors[f"{model.module.format(layer)}.{suffix}"] = np.array(value, dtype)
    if case.fault == "draft":
        for suffix in NAMES[case.names].values():
            tensors[f"mtp.layers.0.self_attn.{suffix}"] = np.array([0.75], dtype)
    return tensors


def _scale_file(case, model):
    ranks = {
        str(rank): {str(layer): scale("k", layer) * (rank + 1) for layer in model.layers}
        for rank in range(case.tp)
    }
    file = {"model_type": model.config["model_type"]}
    file["kv_cache"] = {"dtype": "float8_e4m3fn", "scaling_factor": ranks}
    SIDE_FAULTS[case.side](file, ranks)
    return file


def mutations(checkpoint):
    """The checkpoint, with each value of its quantisation documents in turn made nonsense."""

    def variants(node):
        for key, value in node.items():
            nested = variants(value) if isinstance(value, dict) else ()
            for other in (None, "x", -1, 10**400, [], [[]], {}, {"a": []}, *nested):
                yield node | {key: other}

    for file, document in checkpoint.documents.items():
        if file == filenames.CONFIG:
            block = {"quantization_config": document.get("quantization_config")}
            changed = (document | variant for variant in variants(block))
        else:
            changed = () if file == filenames.INDEX else variants(document)
        yield from (with_documents(checkpoint, {file: variant}) for variant in changed)
