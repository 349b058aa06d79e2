"""How the loader of each model class treats scale tensors. Files are in model_executor/models/."""

from dataclasses import dataclass
from typing import Literal

from ...checkpoint.decoder import Decoder


@dataclass(frozen=True)
class Architecture:
    """`loader` decides the fate of a scale that has no parameter to go to:

    lenient  dropped if its name is canonical and a quantisation config exists; else an error
    strict   an error
    skips    dropped, unless its name has that of a projection in it
    deaf     dropped if its name is that of a Q, K or V scale; no scale has a parameter

    `stems` are prefixes of the decoder layers that the class treats as one. `hybrid` classes have
    layers without attention.
    """

    loader: Literal["lenient", "strict", "skips", "deaf"] = "lenient"
    stems: tuple[str, ...] = ()
    hybrid: bool = False
    skips_draft: bool = False
    modelled: bool = True


_PLAIN = Architecture()
_MULTIMODAL = Architecture(stems=("language_model.model.layers", "model.language_model.layers"))
_DEEPSEEK = Architecture("deaf", skips_draft=True)

ARCHITECTURES = {
    "LlamaForCausalLM": _PLAIN,  # transformers/base.py, as are the next two
    "Qwen2ForCausalLM": _PLAIN,
    "Phi3ForCausalLM": _PLAIN,
    "MistralForCausalLM": _PLAIN,  # mistral.py
    "MixtralForCausalLM": _PLAIN,  # mixtral.py
    "Qwen3ForCausalLM": _PLAIN,  # qwen3.py
    "Qwen3MoeForCausalLM": _PLAIN,  # qwen3_moe.py
    "Qwen3NextForCausalLM": Architecture(  # qwen3_next.py
        "strict", hybrid=True, skips_draft=True
    ),
    "Gemma2ForCausalLM": _PLAIN,  # gemma2.py
    "Gemma3ForCausalLM": _PLAIN,  # gemma3.py
    "Gemma3ForConditionalGeneration": _MULTIMODAL,  # gemma3_mm.py
    "Gemma3nForCausalLM": _PLAIN,  # gemma3n.py
    "Gemma4ForCausalLM": _PLAIN,  # gemma4.py
    "GptOssForCausalLM": Architecture("skips"),  # gpt_oss.py
    "Llama4ForCausalLM": Architecture("strict"),  # llama4.py
    "Llama4ForConditionalGeneration": Architecture(  # mllama4.py
        "strict", stems=("language_model.model.layers", "model.layers")
    ),
    "Qwen2_5_VLForConditionalGeneration": Architecture(  # qwen2_5_vl.py
        stems=("model.layers", "model.language_model.layers")
    ),
    "GPT2LMHeadModel": Architecture("strict", stems=("h", "transformer.h")),  # gpt2.py
    # deepseek_v2.py renames each scale twice, and the result matches no parameter.
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV3ForCausalLM": _DEEPSEEK,
}


def architecture_of(decoder: Decoder) -> Architecture:
    """An unlisted class is taken to load as most do or, with MLA, as DeepSeek's does."""
    loader: Literal["deaf", "lenient"] = "deaf" if decoder.is_mla else "lenient"
    guess = Architecture(loader, hybrid=True, skips_draft=True, modelled=False)
    return ARCHITECTURES.get(decoder.architecture, guess)
