"""Fit a model to an fp8 KV cache, quantise its weights to FP8, add scales, and gate on the result.

    python prepare_model.py MODEL OUTPUT [--data SOURCE] [--held-out SOURCE] [--max-kl X]

The order matters: a fit needs unquantised weights, and scales must suit the final ones. The verdict
is measured from MODEL, so it includes what the fit and the quantised weights cost.

Needs llm-compressor. Exits with 0 if OUTPUT is fit to serve, 1 if not, and 2 without a verdict.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvcalib


def quantise_weights(source: Path, folder: Path) -> None:
    config = AutoConfig.from_pretrained(source)
    del config.quantization_config  # it declares the cache's scales, which are measured again
    model = AutoModelForCausalLM.from_pretrained(source, config=config, dtype="auto")
    recipe = QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", help="calibration rows; by default, the built-in corpus")
    parser.add_argument("--held-out", help="rows to check on; by default, the built-in text")
    parser.add_argument("--max-kl", type=float, help="the most KL a token that passes")
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Beside the output, so that kvcalib links the weights and does not copy them.
        with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
            fitted, weights = Path(scratch, "fitted"), Path(scratch, "fp8-weights")
            kvcalib.calibrate(args.model, fitted, data=args.data, fit=True, no_verify=True)
            quantise_weights(fitted, weights)
            kvcalib.calibrate(weights, args.output, data=args.data, force=True, no_verify=True)
        result = kvcalib.verify(
            args.output, reference=args.model, data=args.held_out, max_kl=args.max_kl
        )
    except kvcalib.KvcalibError as error:
        print(error, error.fix, file=sys.stderr)
        return 2

    for finding in result.findings:
        print(f"{finding.severity} {finding.code}: {finding.message}", file=sys.stderr)
    for doubt in result.doubts:
        print(f"doubt: {doubt}", file=sys.stderr)
    if not (result.ok and result.confirmed):
        return 1
    print(result.engines["vllm"].serve_command)
    return 0


if __name__ == "__main__":
    sys.exit(main())
