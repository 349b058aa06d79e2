"""Quantise a model's weights with llm-compressor, without data, for the other benchmarks to edit.

python benchmarks/peer_weights.py {fp8,int4} MODEL OUTPUT
"""

import sys

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

SCHEMES = {"fp8": "FP8_DYNAMIC", "int4": "W4A16"}


def main(form: str, folder: str, output: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(device)
    scheme = preset_name_to_scheme(SCHEMES[form], ["Linear"])
    if form == "int4" and model.config.hidden_size % scheme.weights.group_size:
        scheme.weights.group_size = 64  # the two smaller SmolLM2s are no multiple of 128 wide
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(output)
    AutoTokenizer.from_pretrained(folder).save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
