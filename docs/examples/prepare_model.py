"""Quantise a model's weights to FP8, add KV-cache scales, and gate on the result.

    python prepare_model.py MODEL OUTPUT [--data SOURCE] [--max-kl X]

Needs llm-compressor. Exits with 0 if OUTPUT is fit to serve, 1 if not, and 2 without a verdict.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcalib


def quantise_weights(model_id: str, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype="auto")
    recipe = QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model_id).save_pretrained(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", help="calibration rows; by default, the built-in corpus")
    parser.add_argument("--max-kl", type=float, help="the most KL a token that passes")
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Beside the output, so that kvcalib links the weights and does not copy them.
        with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
            weights = Path(scratch, "fp8-weights")
            quantise_weights(args.model, weights)
            kvcalib.calibrate(weights, args.output, data=args.data, force=True, no_verify=True)
        result = kvcalib.verify(args.output, max_kl=args.max_kl)
    except kvcalib.KvcalibError as error:
        print(error, error.fix, file=sys.stderr)
        return 2

    for finding in result.findings:
        print(f"{finding.severity} {finding.code}: {finding.message}", file=sys.stderr)
    if result.ok:
        print(result.engines["vllm"].serve_command)
    return 0 if result.ok else 1


if __name__ == "__main__":
    sys.exit(main())
