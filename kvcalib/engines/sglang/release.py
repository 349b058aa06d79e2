"""What distinguishes an SGLang release: its survey, and what was read under sglang/srt/."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.names import as_k
from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.parser import Parser
from kvcalib.engines.startup import GELU_TANH, PLAIN_GPT2, SILU, Settings

NAME = "sglang"
SURVEY = Path(__file__).with_name("survey.json")
OTHER_NAME = "k_zero_point"  # it stands for every name that the survey did not try


@dataclass(frozen=True)
class Loader:
    """What a model class's own `load_weights` did in the survey. SGLang has no common path for
    scales: a name that one class loads, another drops and a third crashes on.

    `scales` has each name's outcome where attention has scale parameters, and `stops_bare` the
    names that it raises on where attention has none. Its `traits` are among:

    reads-file      it takes scales from the file after --quantization-param-path
    needs-flag      it does not keep the `quant_config` that `--kv-cache-dtype auto` reads
    forgives-one    it drops a scale that it would raise on, if the value is 1.0
    flat-config     it disregards a quantization_config under `text_config`
    renames-scales  it takes Mistral's names for the scales of fp8 weights, and so no block scales
    """

    scales: Mapping[str, str]
    stops_bare: Sequence[str]
    traits: Sequence[str]
    confirmed: bool

    @property
    def takes_scales(self) -> bool:
        return "holds" in self.scales.values()

    def outcome(self, suffix: str, has_parameters: bool) -> str:
        """Whether it holds, drops or stops. V's scale fares as K's."""
        name = as_k(suffix) if as_k(suffix) in self.scales else OTHER_NAME
        if has_parameters:
            return self.scales.get(name, "drops")
        return "stops" if name in self.stops_bare else "drops"


def loader_of(architecture: str) -> Loader:
    """Most model files load no scale, so an unknown class is taken to run at 1.0."""
    return surveyed_loaders().get(architecture, Loader({}, (), ("needs-flag",), confirmed=False))


@cache
def parser() -> Parser:
    return Parser(json.loads(SURVEY.read_bytes())["flags"], DIALECTS[NAME].units)


@cache
def surveyed_loaders() -> dict[str, Loader]:
    own = json.loads(SURVEY.read_bytes())["own"]
    return {
        name: Loader(
            alike["scales"], alike["stops_bare"], alike["traits"], name not in own["unconfirmed"]
        )
        for alike in own["loaders"]
        for name in alike["architectures"]
    }


@dataclass(frozen=True)
class Backend:
    """An attention backend. None has a Q scale, so one that rounds Q to fp8 does so at 1.0."""

    name: str
    fp8_query_in_prefill: bool = False
    fp8_query_in_decode: bool = False
    applies_scales: bool = True
    # It multiplies by the scales even when it reads a 16-bit cache, which was written without
    # dividing by them (mem_cache/memory_pool.py: set_kv_buffer).
    scales_16_bit_cache: bool = False


@dataclass(frozen=True)
class Release:
    version: str
    required_settings: Mapping[str, Settings]  # by architecture, as is the next
    required_keys: Mapping[str, str]
    backends: Mapping[str, Backend]  # the default first
    mla_backends: Mapping[str, Backend]
    allowed_backends: Mapping[str, tuple[str, ...]]  # by the start of an architecture's name
    cache_flags: Mapping[str, CacheDtype | None]  # None leaves the choice to the checkpoint
    methods_without_scales: frozenset[str]
    tested_methods: frozenset[str]  # those that the differential test covers
    tested_architectures: frozenset[str]


# By `architectures[0]`. The differential test gives these classes every format and fault.
_TESTED = """
    LlamaForCausalLM MistralForCausalLM Phi3ForCausalLM MixtralForCausalLM GPT2LMHeadModel
    Qwen2ForCausalLM Qwen2MoeForCausalLM Qwen2_5_VLForConditionalGeneration Qwen3ForCausalLM
    Qwen3MoeForCausalLM Qwen3NextForCausalLM Qwen3_5ForConditionalGeneration Glm4ForCausalLM
    Qwen3_5MoeForConditionalGeneration Glm4MoeForCausalLM GemmaForCausalLM Gemma2ForCausalLM
    Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma4ForCausalLM Olmo2ForCausalLM
    Gemma4ForConditionalGeneration GraniteForCausalLM DeepseekV2ForCausalLM DeepseekV3ForCausalLM
    GptOssForCausalLM Llama4ForCausalLM Llama4ForConditionalGeneration
"""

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


# triton_backend.py rounds Q against a cached prefix and in grouped decode. A prompt's current piece
# stays in 16 bits, so a prediction is the worst case: a row that was all generated.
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

# SGLang 1.0.1.
SGLANG_1_0 = Release(
    version="1.0.1",
    tested_architectures=frozenset(_TESTED.split()),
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
