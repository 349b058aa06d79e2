"""Time `calibrate` and `verify` through the Python API, on a few layers of a large model's shape.

    python -m benchmarks.shapes SHAPE SCRATCH [--layers N] [--jobs JOB...] [--csv FILE]

A JOB is `calibrate` (512 rows of 2,048 tokens, with no check), `verify` (its defaults, on that
output) or a length, for `verify` on one row of so many tokens. Run a job twice to leave out the
time to compile its kernels. To time another release, copy this file and testkit/ into its checkout.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

import kvcalib
from kvcalib.options import CalibrateOptions
from testkit.models.large import SHAPES, write_model, write_rows

from .table import write_csv

_VOCAB = 49152  # the smallest of the shapes'


def run_job(job: str, model: Path, layers: int) -> dict[str, Any]:
    """`second_layer` is that layer's seconds, with the wait for its weights: what one more adds."""
    output = model.with_name(f"{model.name}-{kvcalib.__version__}")
    data = model.with_name(f"rows-{job}.jsonl")
    ends: dict[int, float] = {}

    def progress(event: kvcalib.Note | kvcalib.Step) -> None:
        if isinstance(event, kvcalib.Step):
            layer, rest = divmod(event.done * (layers + (job != "calibrate")), event.total)
            if not rest:
                torch.cuda.current_stream().synchronize()
                ends[layer] = time.perf_counter()

    if job != "verify" and not data.exists():
        write_rows(data, *((512, 2048) if job == "calibrate" else (1, int(job))), _VOCAB)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    if job == "calibrate":
        link = {"link": True} if "link" in CalibrateOptions.model_fields else {}  # 0.1.0's default
        options = {"data": [str(data)], "no_verify": True, "force": True} | link
        kvcalib.calibrate(model, output, progress=progress, **options)
    else:
        options = {} if job == "verify" else {"data": [str(data)], "max_length": int(job)}
        # The weights are random, so a failing KL would only start a search for layers to skip.
        kvcalib.verify(output, progress=progress, max_kl=10, **options)
    return {
        "seconds": round(time.perf_counter() - start, 2),
        "second_layer": round(ends[2] - ends[1], 2) if layers > 1 else None,
        "gpu_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=["calibrate", "verify"])
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    model, rows = options.scratch / f"{options.shape}-{options.layers}", []
    if not model.exists():
        write_model(options.shape, model, options.layers)
    for job in options.jobs:
        rows.append({"model": model.name, "job": job} | run_job(job, model, options.layers))
        print(rows[-1], flush=True)
        if options.csv:
            write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
