"""SGLang 1.0.1 as data. Cited files are under sglang/srt/.

SGLang has no common path for scales: a name that one model loads, another drops and a third
crashes on.
"""

from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.startup import GELU_TANH, PLAIN_GPT2, SILU, Settings

from .release import ALL, NONE, Backend, Loader, Name, Release


def _crashing(loads: Name, fatal: Name, also_without_parameters: Name = NONE) -> Loader:
    return Loader(loads, fatal, fatal | also_without_parameters)


# model_loader/weight_utils.py: maybe_remap_kv_scale_name. It turns attn.k_scale into
# attn.attn.k_scale, so the models that call it drop the parameter's own name.
_REMAPPED = Name.MODULE | Name.PROJECTION | Name.SINGLE | Name.OUTPUT
_NO_PARAMETER = Name.QUERY | Name.QUERY_OUTPUT | Name.PROB | Name.OTHER
# Names that a loader takes for a shard of qkv_proj, and looks up without a check.
_SHARDS = Name.PROJECTION | Name.OUTPUT | Name.QUERY_OUTPUT

_LLAMA = Loader(_REMAPPED, reads_file=True)
_QWEN2 = Loader(Name.CHILD, reads_file=True)
_STRICT = _crashing(Name.CHILD, ALL)
_GEMMA3 = _crashing(_REMAPPED, _NO_PARAMETER, Name.OUTPUT)
_QWEN3_5 = Loader(Name.MODULE | Name.PROJECTION | Name.CHILD, reads_nested_config=False)
_DEEPSEEK = Loader(Name.PROJECTION | Name.MQA)

# By `architectures[0]`; each comment names the file in models/.
_LOADERS = {
    # llama.py, mistral.py
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Phi3ForCausalLM": _LLAMA,
    # qwen2.py, glm4.py, qwen2_moe.py, qwen2_5_vl.py, mixtral.py
    "Qwen2ForCausalLM": _QWEN2,
    "Glm4ForCausalLM": _QWEN2,
    "Qwen2MoeForCausalLM": Loader(Name.CHILD),
    "Qwen2_5_VLForConditionalGeneration": replace(
        _crashing(Name.CHILD, _SHARDS), follows_config=False
    ),
    "MixtralForCausalLM": _crashing(Name.CHILD, _SHARDS | Name.FUSED),
    # gemma.py, gpt2.py, olmo2.py, granite.py
    "GemmaForCausalLM": _STRICT,
    "GPT2LMHeadModel": _STRICT,
    "Olmo2ForCausalLM": replace(_STRICT, follows_config=False),
    "GraniteForCausalLM": _crashing(Name.CHILD, ~Name.SINGLE),
    # gemma2.py, gemma3_causal.py, gemma3_mm.py, gemma4_causal.py, gemma4_mm.py
    "Gemma2ForCausalLM": _crashing(Name.MODULE | Name.SINGLE, _SHARDS | Name.FUSED | _NO_PARAMETER),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "Gemma4ForCausalLM": Loader(_REMAPPED),
    "Gemma4ForConditionalGeneration": Loader(_REMAPPED),
    # qwen3_next.py, qwen3_5.py
    "Qwen3NextForCausalLM": replace(
        _crashing(Name.PROJECTION | Name.CHILD, ALL), forgives_one=True
    ),
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5,
    # deepseek_common/deepseek_weight_loader.py
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    # qwen3.py, qwen3_moe.py, glm4_moe.py, gpt_oss.py, llama4.py, mllama4.py
    "Qwen3ForCausalLM": Loader(reads_file=True),
    "Qwen3MoeForCausalLM": Loader(),
    "Glm4MoeForCausalLM": Loader(),
    "GptOssForCausalLM": Loader(),
    "Llama4ForCausalLM": Loader(),
    "Llama4ForConditionalGeneration": _crashing(NONE, Name.QUERY | Name.OTHER),
}

# Config values without which a class raises as it is built.
_REQUIRED: dict[str, Settings] = {
    **dict.fromkeys(("LlamaForCausalLM", "MistralForCausalLM", "Phi3ForCausalLM"), SILU),
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Qwen3ForCausalLM"), SILU),
    **dict.fromkeys(("Qwen2_5_VLForConditionalGeneration", "Qwen3NextForCausalLM"), SILU),
    **dict.fromkeys(
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"), SILU
    ),
    **dict.fromkeys(("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "GraniteForCausalLM"), SILU),
    **dict.fromkeys(("Glm4ForCausalLM", "Glm4MoeForCausalLM"), SILU),
    **dict.fromkeys(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), GELU_TANH),
    **dict.fromkeys(("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"), GELU_TANH),
    "Gemma2ForCausalLM": {**GELU_TANH, "hidden_act": ("gelu_pytorch_tanh",)},
    "GPT2LMHeadModel": PLAIN_GPT2,
}
# Keys that a class reads without a default. Published configs have them; transformers 5 adds none.
_REQUIRED_KEYS = {
    "Gemma2ForCausalLM": "hidden_act",
    "Qwen3NextForCausalLM": "full_attention_interval",
}


def _by_name(*backends: Backend) -> dict[str, Backend]:
    return {backend.name: backend for backend in backends}


# triton_backend.py rounds Q against a cached prefix and in grouped decode: the worse case is taken.
_TRITON = Backend("triton", True, True, scales_16_bit_cache=True)
_TORCH = [Backend(name, applies_scales=False) for name in ("torch_native", "flex_attention")]
_MHA = _by_name(
    Backend("fa3", True, True),  # flashattention_backend.py: prepare_paged_mha_query
    Backend("fa4"),
    Backend("flashinfer", scales_16_bit_cache=True),
    Backend("trtllm_mha", fp8_query_in_prefill=True),
    _TRITON,
    *_TORCH,
)
_MLA = _by_name(
    Backend("fa3", applies_scales=False),
    Backend("flashinfer", applies_scales=False),
    Backend("flashmla", fp8_query_in_decode=True),
    _TRITON,
    *_TORCH,
)
# arg_groups/model_hook.py and model_overrides/, by the start of the architecture's name.
# The first is the default.
_ALLOWED_BACKENDS = {
    "GptOss": ("fa3", "triton", "trtllm_mha", "fa4"),
    "Llama4": ("fa3", "triton", "trtllm_mha"),
    "Gemma4": ("triton", "fa3", "trtllm_mha", "fa4"),
    "Olmo2": ("fa3", *(name for name in _MHA if name not in ("fa3", "flashinfer"))),
}

# arg_groups/choices.py: BUILT_IN_KV_CACHE_DTYPES, less the integer and block-scaled formats.
_CACHE_FLAGS = {
    "auto": None,
    "fp8_e4m3": CacheDtype.FP8_E4M3,
    "fp8_e5m2": CacheDtype.FP8_E5M2,
    "bf16": CacheDtype.BFLOAT16,
    "bfloat16": CacheDtype.BFLOAT16,
}

# layers/quantization/__init__.py: the other methods on CUDA that give attention no scales.
_WEIGHTS_ONLY = (
    "auto-round",
    "awq_marlin",
    "bitsandbytes",
    "blockwise_int8",
    "gptq_marlin",
    "moe_wna16",
    "mxfp4",
    "w4afp8",
    "w8a8_fp8",
    "w8a8_int8",
)

SGLANG_1_0 = Release(
    version="1.0.1",
    loaders=_LOADERS,
    required_settings=_REQUIRED,
    required_keys=_REQUIRED_KEYS,
    backends=_MHA,
    mla_backends=_MLA,
    allowed_backends=_ALLOWED_BACKENDS,
    cache_flags=_CACHE_FLAGS,
    methods_without_scales=frozenset(_WEIGHTS_ONLY),
    tested_methods=frozenset(
        {"compressed-tensors", "fp8", "quark", "awq", "gptq"}
        | {"modelopt_fp8", "modelopt_fp4", "modelopt_mixed"}
    ),
)
