"""What each model file's own `load_weights` does with each name of a scale.

SGLang has no common path: a name that one model loads, another drops and a third crashes on.
"""

from dataclasses import dataclass, replace
from enum import Flag, auto

from kvcalib.engines.settings import GELU_TANH, PLAIN_GPT2, SILU, Settings


class Name(Flag):
    """Kinds of suffix under an attention module."""

    MODULE = auto()
    PROJECTION = auto()
    CHILD = auto()
    FUSED = auto()
    SINGLE = auto()
    OUTPUT = auto()
    MQA = auto()
    QUERY = auto()
    QUERY_OUTPUT = auto()
    PROB = auto()
    OTHER = auto()


NONE, ALL = Name(0), ~Name(0)
_PAIRS = {
    Name.MODULE: "{0}_scale",
    Name.PROJECTION: "{0}_proj.{0}_scale",
    Name.CHILD: "attn.{0}_scale",
    Name.FUSED: "qkv_proj.{0}_scale",
    Name.OUTPUT: "{0}_proj.output_scale",
    Name.MQA: "attn_mqa.{0}_scale",
}
SUFFIXES = {form.format(kind): name for name, form in _PAIRS.items() for kind in "kv"} | {
    "kv_scale": Name.SINGLE,
    "q_scale": Name.QUERY,
    "attn.q_scale": Name.QUERY,
    "q_proj.output_scale": Name.QUERY_OUTPUT,
    "prob_output_scale": Name.PROB,
}


@dataclass(frozen=True)
class Loader:
    """A name in `takes` reaches the layer's parameters, if it has them. A name that does not is
    dropped, unless it is in `fatal` (or, in a layer without parameters, `fatal_unslotted`).

    `takes` is empty where attention is built without the quantisation config. `forgives_one`: an
    unexpected scale is fatal only if it is not 1.0. `reads_file`: the class has
    `load_kv_cache_scales`. `follows_config`: it keeps the `quant_config` that `auto` consults.
    `reads_nested_config`: a quantization_config under `text_config` counts.
    """

    takes: Name = NONE
    fatal: Name = NONE
    fatal_unslotted: Name = NONE
    forgives_one: bool = False
    reads_file: bool = False
    follows_config: bool = True
    reads_nested_config: bool = True


def _crashing(takes: Name, fatal: Name, unslotted: Name = NONE) -> Loader:
    return Loader(takes, fatal, fatal | unslotted)


# model_loader/weight_utils.py: maybe_remap_kv_scale_name. It turns attn.k_scale into
# attn.attn.k_scale, so the models that call it drop the parameter's own name.
_REMAPPED = Name.MODULE | Name.PROJECTION | Name.SINGLE | Name.OUTPUT
_UNPLACED = Name.QUERY | Name.QUERY_OUTPUT | Name.PROB | Name.OTHER
# Names that a loader takes for a shard of qkv_proj, and looks up without a check.
_SHARDS = Name.PROJECTION | Name.OUTPUT | Name.QUERY_OUTPUT

_LLAMA = Loader(_REMAPPED, reads_file=True)
_QWEN2 = Loader(Name.CHILD, reads_file=True)
_STRICT = _crashing(Name.CHILD, ALL)
_GEMMA3 = _crashing(_REMAPPED, _UNPLACED, Name.OUTPUT)
_QWEN3_5 = Loader(Name.MODULE | Name.PROJECTION | Name.CHILD, reads_nested_config=False)
_DEEPSEEK = Loader(Name.PROJECTION | Name.MQA)

# By `architectures[0]`; each comment names the file in models/.
LOADERS = {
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
    "Gemma2ForCausalLM": _crashing(Name.MODULE | Name.SINGLE, _SHARDS | Name.FUSED | _UNPLACED),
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
# Most model files load no scale, so nothing better than 1.0 can be promised for the others.
UNMODELLED = Loader(follows_config=False)

# Config values without which a class raises as it is built.
REQUIRED: dict[str, Settings] = {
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
SPELLED_OUT = {"Gemma2ForCausalLM": "hidden_act", "Qwen3NextForCausalLM": "full_attention_interval"}
