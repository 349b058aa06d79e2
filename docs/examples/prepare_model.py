"""Fit a model to an fp8 KV cache, quantise its weights to FP8, add scales, and gate on the result.

    python prepare_model.py MODEL OUTPUT [--data SOURCE] [--held-out SOURCE] [--max-kl X] [--force]

In this order Q and K are rounded only once, and the scales suit the final weights. The verdict is
measured from MODEL, so it includes what the fit and the quantised weights cost.

Needs llm-compressor. Exits with 0 if the result is fit to serve, 1 if not, and 2 without a verdict.
OUTPUT is written only on a pass, and a checkpoint there is replaced only with --force.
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


def prepare(args: argparse.Namespace, scratch: Path) -> int:
    fitted, ready = scratch / "fitted", scratch / "fp8-weights"
    kvcalib.calibrate(args.model, fitted, data=args.data, fit=True, no_verify=True)
    quantise_weights(fitted, ready)
    scaled = kvcalib.calibrate(ready, scratch / "scaled", data=args.data, no_verify=True, link=True)
    result = kvcalib.verify(
        scaled.output, reference=args.model, data=args.held_out, max_kl=args.max_kl
    )
    for finding in result.findings:
        print(f"{finding.severity} {finding.code}: {finding.message}", file=sys.stderr)
    if not result.ok:
        return 1
    # A copy cannot know what the fit costs, but that was measured just now.
    written = kvcalib.apply(
        scaled.output,
        scaled.output,
        args.output,
        force=args.force,
        link=True,
        allow=["fit-unproven"],
    )
    if not written.ok:
        return 1
    print(written.engines["vllm"].serve_command)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", help="calibration rows; by default, the built-in corpus")
    parser.add_argument("--held-out", help="rows to check on; by default, the built-in text")
    parser.add_argument("--max-kl", type=float, help="the most KL a token that passes")
    parser.add_argument("--force", action="store_true", help="replace a checkpoint at OUTPUT")
    args = parser.parse_args()
    try:
        # A dry run refuses an OUTPUT that is taken, before any work is done.
        kvcalib.calibrate(args.model, args.output, data=args.data, force=args.force, dry_run=True)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, so that the weights can be linked and need no copy.
        with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
            return prepare(args, Path(scratch))
    except kvcalib.KvcalibError as error:
        print(error, error.fix, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
