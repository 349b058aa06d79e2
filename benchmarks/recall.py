"""Whether the built-in text finds the harm that outside texts do, at 8,000 tokens.

    python -m benchmarks.recall SCRATCH CHECKPOINT... [--csv FILE]

Each CHECKPOINT is a calibrated model, or SOURCE=FITTED for one that is measured from its source.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import kvcalib
from kvcalib.evaluation import simulator
from testkit.texts import cut, outside_texts, save_rows

from .table import write_csv

LENGTH, ROWS = 8000, 2


def figures(scratch: Path, checkpoint: str, reference: str | None) -> list[dict[str, Any]]:
    """A row for each kind of built-in text, and for each outside text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    name, sources = Path(checkpoint).name, {"built in": None}
    for text, words in outside_texts().items():
        sources[text] = save_rows(scratch / f"{text}.jsonl", cut(tokenizer, words, ROWS, LENGTH))
    rows = []
    for source, data in sources.items():
        length = {"context": LENGTH, "max_length": LENGTH}
        with mock.patch.object(simulator, "advise", return_value=None):  # no part of the verdict
            result = kvcalib.verify(checkpoint, data=data, reference=reference, **length)
        shared = {"verdict": result.verdict, "floor": round(result.quality.kl_floor, 5)}
        rows += [
            {"model": name, "source": source, "kind": kind.kind, "kl": round(kind.kl, 5)} | shared
            for kind in result.quality.kinds
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    table = []
    for each in options.checkpoints:
        reference, _, checkpoint = each.rpartition("=")
        table += (rows := figures(options.scratch, checkpoint, reference or None))
        ours, theirs = (
            max((r for r in rows if (r["source"] == "built in") == own), key=lambda r: r["kl"])
            for own in (True, False)
        )
        print(
            f"{ours['model']}: {ours['verdict']}; {ours['kind']} {ours['kl']:.4f}, "
            f"{theirs['source']} {theirs['kl']:.4f}: {ours['kl'] / theirs['kl']:.2f} times"
        )
    if options.csv:
        write_csv(options.csv, table)


if __name__ == "__main__":
    main()
