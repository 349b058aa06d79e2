"""What was read in the source of vLLM 0.35 and 0.36, beyond what a survey can ask it.

Cited files are in the `vllm` package.
"""

from dataclasses import replace

from kvcalib.engines.startup import GELU_TANH, PLAIN_GPT2, SILU, Settings

from .release import Architecture, Backend

READ = ("0.35", "0.36")
# A class that was not read is taken to load as most do.
USUAL = Architecture(skips_draft=True, read=False)

# layers/activation.py: get_act_and_mul_fn
_GATED: Settings = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu", "geglu", "silu", "swish", "swigluoai")
}
_PLAIN = Architecture()
_GEMMA = Architecture(requires=_GATED)
_MULTIMODAL = replace(
    _GEMMA, prefixes=("language_model.model.layers", "model.language_model.layers")
)
_DEEPSEEK = Architecture(skips_draft=True, requires=SILU)
_LLAMA4 = Architecture(unnamed_embedding=True)

# By `architectures[0]`. Each comment names a file in model_executor/models/.
ARCHITECTURES = {
    "LlamaForCausalLM": _PLAIN,  # transformers/base.py, as are the next two
    "Qwen2ForCausalLM": _PLAIN,
    "Phi3ForCausalLM": _PLAIN,
    "MistralForCausalLM": Architecture(requires=SILU, unnamed_embedding=True),  # mistral.py
    "MixtralForCausalLM": _PLAIN,  # mixtral.py
    "Qwen3ForCausalLM": Architecture(requires=SILU),  # qwen3.py
    "Qwen3MoeForCausalLM": _PLAIN,  # qwen3_moe.py
    "Qwen3NextForCausalLM": Architecture(skips_draft=True, requires=SILU),  # qwen3_next.py
    "Gemma2ForCausalLM": Architecture(requires=GELU_TANH),  # gemma2.py
    "Gemma3ForCausalLM": _GEMMA,  # gemma3.py
    "Gemma3ForConditionalGeneration": _MULTIMODAL,  # gemma3_mm.py
    "Gemma3nForCausalLM": Architecture(  # gemma3n.py
        requires={**GELU_TANH, "altup_correct_scale": (True,)}
    ),
    "Gemma4ForCausalLM": _GEMMA,  # gemma4.py
    "GptOssForCausalLM": _PLAIN,  # gpt_oss.py
    "Llama4ForCausalLM": _LLAMA4,  # llama4.py
    "Llama4ForConditionalGeneration": replace(  # mllama4.py
        _LLAMA4, prefixes=("language_model.model.layers", "model.layers")
    ),
    "Qwen2_5_VLForConditionalGeneration": Architecture(  # qwen2_5_vl.py
        prefixes=("model.layers", "model.language_model.layers"), requires=SILU
    ),
    "GPT2LMHeadModel": Architecture(  # gpt2.py
        prefixes=("h", "transformer.h"), requires=PLAIN_GPT2
    ),
    "DeepseekV2ForCausalLM": _DEEPSEEK,  # deepseek_v2.py, as is the next
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    # models/deepseek_v4/: _select_dsv4_attn_cls, _resolve_dsv4_kv_cache_dtype.
    "DeepseekV4ForCausalLM": Architecture(
        skips_draft=True, backend=Backend("FLASHMLA_SPARSE_DSV4", own_cache="fp8_ds_mla")
    ),
}

_FLASH = Backend("FLASH_ATTN", True, True, needs_bfloat16=True)
_FLASHINFER = Backend("FLASHINFER", scales_16_bit_cache=True)
_TRITON = Backend("TRITON_ATTN", True, True, fails_on_e5m2=True)
_FLASHMLA = Backend("FLASHMLA", fp8_query_in_decode=True)
# From v1/attention/backends/. Any other keeps Q in 16 bits.
_ON_ANY_GPU = (
    _FLASH,
    _FLASHINFER,
    _TRITON,
    _FLASHMLA,
    replace(_FLASH, name="TRITON_FLASH_ATTN"),
    replace(_TRITON, name="TRITON_FLASHINFER", scales_16_bit_cache=True),
    *(replace(_FLASHMLA, name=f"{name}_MLA") for name in ("FLASHINFER", "CUTLASS", "TOKENSPEED")),
    *(Backend(f"{name}_MLA_SPARSE", True, True) for name in ("FLASHINFER", "ROCM_AITER")),
    Backend("FLASHMLA_SPARSE", own_cache="fp8_ds_mla"),  # layers/attention/mla_attention.py
)
# flashinfer.py: get_q_data_type. triton_attn.py: TritonAttentionImpl.__init__.
_ON_ONE_GPU = {
    "h100": (
        *(replace(backend, served=True) for backend in (_FLASH, _TRITON, _FLASHMLA)),
        replace(_FLASHINFER, fp8_query_in_prefill=True),
    ),
    "b200": (replace(_FLASHINFER, fp8_query_in_prefill=True, fp8_query_in_decode=True),),
    "a100": (replace(_TRITON, lacks_fp8=True), Backend("TRITON_MLA", lacks_fp8=True)),
}


def backend_on(gpu: str, name: str) -> Backend:
    known = (*_ON_ONE_GPU.get(gpu, ()), *_ON_ANY_GPU)
    return next((backend for backend in known if backend.name == name), Backend(name))


# model_executor/layers/quantization/__init__.py: QuantizationMethods, less the four families that
# give attention scale parameters.
WITHOUT_SCALES = frozenset(
    """awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 mxfp4 gpt_oss_mxfp4 torchao
    inc auto-round experts_int8 humming""".split()  # noqa: SIM905
)
