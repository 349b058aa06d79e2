"""How much of a fit's gain is left once llm-compressor has quantised the weights to FP8.

    python -m benchmarks.fp8_weights SOURCE FITTED SCRATCH [--rows N] [--length N]

FITTED is the output of `calibrate SOURCE --fit`. Each KL is `verify --reference SOURCE`, in
thousandths, on text from outside the project.
"""

import argparse
import runpy
from pathlib import Path

import transformers

import kvcalib
from testkit.texts import cut, outside_texts, save_rows

EXAMPLE = Path(__file__).parents[1] / "docs/examples/prepare_model.py"
AMAX = {"method": "amax", "headroom": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    parser.add_argument("fitted", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rows", type=int, default=12, help="of each text")
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    scratch, quantise_weights = options.scratch, runpy.run_path(str(EXAMPLE))["quantise_weights"]
    scratch.mkdir(parents=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.source)
    texts = outside_texts().values()
    rows = [row for text in texts for row in cut(tokenizer, text, options.rows, options.length)]
    data = {"data": save_rows(scratch / "rows.jsonl", rows), "samples": len(rows)}
    data["context"] = options.length

    kvcalib.calibrate(options.source, scratch / "amax", no_verify=True, **AMAX)
    print("scales", "weights", "KL", sep="\t")
    for name, folder, recipe in (("amax", scratch / "amax", AMAX), ("fit", options.fitted, {})):
        quantise_weights(folder, weights := scratch / f"{name}-weights")
        kvcalib.calibrate(weights, both := scratch / f"{name}-fp8", no_verify=True, **recipe)
        for form, checkpoint in (("16-bit", folder), ("FP8", both)):
            result = kvcalib.verify(checkpoint, reference=options.source, **data)
            print(name, form, f"{1000 * result.quality.kl:.1f}", sep="\t", flush=True)


if __name__ == "__main__":
    main()
