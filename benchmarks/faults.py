"""Plant seeded faults in real models and in their servers, and count what the default check misses.

    python -m benchmarks.faults SCRATCH [--model ID]... [--cases N] [--sound N] [--csv FILE]

testkit/faults.py describes the faults. Each row is printed as it finishes, and the file is written
anew. With `--seconds`, the runs that are not yet queued by then are left out.
"""

import argparse
import json
import math
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import cycle, islice, product, zip_longest
from multiprocessing import get_context
from pathlib import Path
from random import Random

from testkit.engines.server_faults import MAKERS
from testkit.faults import DEVICE, SCALE_FAULTS, Subject, plant, run_sound, summary

from .table import write_csv

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
STRENGTHS = (1.0, 0.45, 0.3, 0.7, 0.15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", action="append", help=f"by default {' and '.join(MODELS)}")
    parser.add_argument("--cases", type=int, default=90, help="most are planted twice")
    parser.add_argument("--skip", type=int, default=0, help="cases that an earlier run covered")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sound", type=int, default=30, help="sound runs")
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    options.scratch.mkdir(parents=True, exist_ok=True)
    # GPT-2's own rounding noise in bfloat16 is a good part of the limit.
    dtype, first = "float16" if DEVICE == "cuda" else "float32", options.first_seed

    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        models = options.model or MODELS
        preparing = [pool.submit(Subject.prepare, m, options.scratch, dtype) for m in models]
        subjects = [future.result() for future in preparing]
        sound = enumerate(islice(cycle(subjects), options.sound), first)
        cases = cycle(product(STRENGTHS, (*reversed(MAKERS), *SCALE_FAULTS), subjects))
        # Every case has a seed of its own, and so a place of its own.
        seeds = Random(first).sample(range(10**6), 10**4)[: options.cases]
        planned = zip(seeds, cases, strict=False)
        in_turn = zip_longest(
            ((run_sound, subject, seed) for seed, subject in sound),
            (
                (plant, subject, kind, strength, seed)
                for seed, (strength, kind, subject) in islice(planned, options.skip, None)
            ),
        )
        jobs = {pool.submit(*run): run[2:] for pair in in_turn for run in pair if run}
        rows, broken = [], 0
        for job in as_completed(jobs):
            if time.monotonic() > deadline:
                for each in jobs:
                    each.cancel()
            if job.cancelled():
                continue
            if job.exception():
                broken += 1
                print(f"No verdict for {jobs[job]}: {job.exception()!r}", flush=True)
                continue
            rows += job.result()
            print(*map(json.dumps, job.result()), sep="\n", flush=True)
            if options.csv:
                write_csv(options.csv, rows)
    for name, (stopped, runs) in summary(rows).items():
        print(f"{name}: the check stops {stopped} of {runs}")
    print(f"{broken} gave no verdict, and {sum(job.cancelled() for job in jobs)} were left out")


if __name__ == "__main__":
    main()
