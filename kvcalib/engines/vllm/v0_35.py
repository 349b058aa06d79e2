"""vLLM 0.35.0 as data. Cited files are in the `vllm` package."""

from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.startup import GELU_TANH, PLAIN_GPT2, SILU, Settings

from .release import Architecture, Backend, Release, Rename

# layers/activation.py: get_act_and_mul_fn
_GATED: Settings = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu", "geglu", "silu", "swish", "swigluoai")
}
_PLAIN = Architecture()
_GEMMA = Architecture(requires=_GATED)
_MULTIMODAL = replace(
    _GEMMA, prefixes=("language_model.model.layers", "model.language_model.layers")
)
_DEEPSEEK = Architecture("drops", skips_draft=True, requires=SILU)
_LLAMA4 = Architecture("strict", unnamed_embedding=True)

# By `architectures[0]`. Each comment names a file in model_executor/models/.
_ARCHITECTURES = {
    "LlamaForCausalLM": _PLAIN,  # transformers/base.py, as are the next two
    "Qwen2ForCausalLM": _PLAIN,
    "Phi3ForCausalLM": _PLAIN,
    "MistralForCausalLM": Architecture(requires=SILU, unnamed_embedding=True),  # mistral.py
    "MixtralForCausalLM": _PLAIN,  # mixtral.py
    "Qwen3ForCausalLM": Architecture(requires=SILU),  # qwen3.py
    "Qwen3MoeForCausalLM": _PLAIN,  # qwen3_moe.py
    "Qwen3NextForCausalLM": Architecture(  # qwen3_next.py
        "strict", hybrid=True, skips_draft=True, requires=SILU
    ),
    "Gemma2ForCausalLM": Architecture(requires=GELU_TANH),  # gemma2.py
    "Gemma3ForCausalLM": _GEMMA,  # gemma3.py
    "Gemma3ForConditionalGeneration": _MULTIMODAL,  # gemma3_mm.py
    "Gemma3nForCausalLM": Architecture(  # gemma3n.py
        requires={**GELU_TANH, "altup_correct_scale": (True,)}
    ),
    "Gemma4ForCausalLM": _GEMMA,  # gemma4.py
    "GptOssForCausalLM": Architecture("skips"),  # gpt_oss.py
    "Llama4ForCausalLM": _LLAMA4,  # llama4.py
    "Llama4ForConditionalGeneration": replace(  # mllama4.py
        _LLAMA4, prefixes=("language_model.model.layers", "model.layers")
    ),
    "Qwen2_5_VLForConditionalGeneration": Architecture(  # qwen2_5_vl.py
        prefixes=("model.layers", "model.language_model.layers"), requires=SILU
    ),
    "GPT2LMHeadModel": Architecture(  # gpt2.py
        "strict", prefixes=("h", "transformer.h"), requires=PLAIN_GPT2
    ),
    # deepseek_v2.py renames each scale twice, and the result matches no parameter.
    "DeepseekV2ForCausalLM": replace(_DEEPSEEK, tested=False),
    "DeepseekV3ForCausalLM": _DEEPSEEK,
}


# model_executor/layers/quantization/base_config.py: get_cache_scale_mapper
_RENAMES = (
    Rename(r"kv_scale", r"attn.k_scale"),
    Rename(r"[kv]_proj\.([kv])_scale", r"attn.\1_scale", ("self_attn", "mixer")),
    Rename(r"(?:qk)?qkv_proj\.([kv])_scale", r"attn.\1_scale", ("self_attn",)),
    Rename(r"(q)\.scale", r"attn.\1_scale", ("self_attn",)),
    Rename(r"([kv])_cache\.scale", r"attn.\1_scale", ("self_attn",)),
    # fp8.py and quark/quark.py add these.
    Rename(r"([qkv])_proj\.output_scale", r"attn.\1_scale", methods=("fp8", "quark")),
    Rename(r"prob_output_scale", r"attn.prob_scale", ("self_attn",), ("fp8", "quark")),
)

_E4M3 = (CacheDtype.FP8_E4M3,)
_BOTH = (CacheDtype.FP8_E4M3, CacheDtype.FP8_E5M2)
# On an H100, in the order of platforms/cuda.py: _get_backend_priorities. Each comment names a file
# in v1/attention/backends/.
_BACKENDS = (
    Backend(  # flash_attn.py, fa_utils.py
        "FLASH_ATTN",
        _E4M3,
        fp8_query_in_prefill=True,
        fp8_query_in_decode=True,
        head_sizes=tuple(range(8, 513, 8)),
        fp8_head_sizes=(*range(8, 257, 8), 512),
        per_head=True,
        needs_bfloat16=True,
        served=True,
    ),
    Backend(  # flashinfer.py: get_q_data_type, FlashInferImpl.forward
        "FLASHINFER",
        _BOTH,
        fp8_query_in_prefill=True,
        head_sizes=(64, 128, 256, 512),
        image_prefix=True,
        scales_16_bit_cache=True,
    ),
    Backend(  # triton_attn.py
        "TRITON_ATTN",
        _BOTH,
        fp8_query_in_prefill=True,
        fp8_query_in_decode=True,
        min_head_size=32,
        image_prefix=True,
        fails_on_e5m2=True,
        served=True,
    ),
    Backend("FLEX_ATTENTION", (), sinks=False),  # flex_attention.py
    Backend("FLASH_ATTN_MLA", (), mla=True),  # mla/flashattn_mla.py
    Backend("FLASHMLA", _E4M3, fp8_query_in_decode=True, mla=True, served=True),  # mla/flashmla.py
    Backend("TRITON_MLA", _E4M3, mla=True),  # mla/triton_mla.py
)

# config/cache.py: CacheDType.
_CACHE_FLAGS = {
    "auto": None,
    "fp8": CacheDtype.FP8_E4M3,
    "fp8_e4m3": CacheDtype.FP8_E4M3,
    "fp8_e5m2": CacheDtype.FP8_E5M2,
    "bfloat16": CacheDtype.BFLOAT16,
    "float16": CacheDtype.FLOAT16,
}

# model_executor/layers/quantization/__init__.py: QuantizationMethods, less the four families that
# give attention scale parameters.
_WITHOUT_SCALES = frozenset(
    """awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 mxfp4 gpt_oss_mxfp4 torchao
    inc auto-round experts_int8 humming""".split()  # noqa: SIM905
)

_V1_WITHOUT_FP8 = (
    "its V1 engine accepts an fp8 cache that its attention backend cannot read, and answers "
    "with noise, raising nothing"
)

VLLM_0_35 = Release(
    version="0.35.0",
    architectures=_ARCHITECTURES,
    renames=_RENAMES,
    backends=_BACKENDS,
    cache_flags=_CACHE_FLAGS,
    methods_without_scales=_WITHOUT_SCALES,
    known_faults={"0.7.1": _V1_WITHOUT_FP8, "0.7.2": _V1_WITHOUT_FP8},
)
