"""How the loader of each model class treats scale tensors. Files are in model_executor/models/."""

from dataclasses import dataclass, field, replace
from typing import Literal

from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.settings import GELU_TANH, PLAIN_GPT2, SILU, Settings


@dataclass(frozen=True)
class Architecture:
    """`loader` decides the fate of a scale that has no parameter to go to:

    lenient  dropped if its name is canonical and a quantisation config exists; else an error
    strict   an error
    skips    dropped, unless its name has that of a projection in it
    deaf     dropped if its name is that of a Q, K or V scale; no scale has a parameter

    `stems` are prefixes of the decoder layers that the class treats as one. `hybrid` classes have
    layers without attention. `requires` are config values without which the class raises. With
    `unnamed_embedding`, it builds its embedding under the name "" (llama.py: LlamaModel).
    """

    loader: Literal["lenient", "strict", "skips", "drops"] = "lenient"
    stems: tuple[str, ...] = ()
    hybrid: bool = False
    skips_draft: bool = False
    modelled: bool = True
    requires: Settings = field(default_factory=dict)
    unnamed_embedding: bool = False


# layers/activation.py: get_act_and_mul_fn
_GATED: Settings = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu", "geglu", "silu", "swish", "swigluoai")
}
_PLAIN = Architecture()
_GEMMA = Architecture(requires=_GATED)
_MULTIMODAL = replace(_GEMMA, stems=("language_model.model.layers", "model.language_model.layers"))
_DEEPSEEK = Architecture("drops", skips_draft=True, requires=SILU)
_LLAMA4 = Architecture("strict", unnamed_embedding=True)

ARCHITECTURES = {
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
        _LLAMA4, stems=("language_model.model.layers", "model.layers")
    ),
    "Qwen2_5_VLForConditionalGeneration": Architecture(  # qwen2_5_vl.py
        stems=("model.layers", "model.language_model.layers"), requires=SILU
    ),
    "GPT2LMHeadModel": Architecture(  # gpt2.py
        "strict", stems=("h", "transformer.h"), requires=PLAIN_GPT2
    ),
    # deepseek_v2.py renames each scale twice, and the result matches no parameter.
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": _DEEPSEEK,
}


def architecture_of(decoder: Decoder) -> Architecture:
    """An unlisted class is taken to load as most do or, with MLA, as DeepSeek's does."""
    loader: Literal["drops", "lenient"] = "drops" if decoder.is_mla else "lenient"
    guess = Architecture(loader, hybrid=True, skips_draft=True, modelled=False)
    return ARCHITECTURES.get(decoder.architecture, guess)
