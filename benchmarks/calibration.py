"""Time whole kvcalib processes on large random-weight models, beside llm-compressor.

    python -m benchmarks.calibration SCRATCH [--jobs NAME...] [--peer-path DIR] [--older DIR]

SCRATCH needs 75 GB; on /dev/shm, the weights are in memory as they would be in the page cache.
The peer's jobs need llm-compressor 0.15.0, installed or under --peer-path. Each job's output is
kept in SCRATCH/logs. A first run with `--layers 4` is quick, and leaves the kernels and Python's
modules compiled.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from testkit.models.large import write_model, write_rows

from .process import bytes_written, measure_process
from .table import write_csv

Row = dict[str, Any]

KVCALIB = (sys.executable, "-m", "kvcalib")
PEER = (sys.executable, Path(__file__).with_name("peer_calibration.py"))
AMAX_ONLY = ("--method", "amax", "--no-verify")
# name: (shape, layers, rows, row length, calibrate's flags)
JOBS = {
    "amax-cold": ("8b", None, 512, 2048, AMAX_ONLY),
    "amax": ("8b", None, 512, 2048, AMAX_ONLY),
    "verify-131072": ("8b", None, 1, 131072, ()),
    "default": ("8b", None, 512, 2048, ()),
    "fit": ("8b", None, 512, 2048, ("--fit",)),
    "peer-tuned": ("8b", None, 512, 2048, ()),
    "peer-default": ("8b", None, 512, 2048, ()),
    "70b": ("70b-fp8", None, 128, 2048, ()),
    "70b-noise": ("70b-fp8", None, 4, 2048, AMAX_ONLY),
    "scout": ("scout-modelopt", 12, 128, 2048, ()),
    "scout-noise": ("scout-modelopt", 12, 4, 2048, AMAX_ONLY),
}
BESIDE_OLDER = ("verify", "70b", "scout")


def run_job(
    name: str, scratch: Path, depth: int | None, path: str | None = None, tag: str = "", *more: str
) -> Row:
    """`path` goes on the PYTHONPATH, `tag` on the job's name, and `more` after its flags."""
    shape, layers, rows, length, flags = JOBS[name]
    layers, models, data = depth or layers, scratch / "models", scratch / "rows.jsonl"
    model, calibrated = models / f"{shape}-{layers or 'all'}", models / "calibrated"
    if not model.exists():
        shutil.rmtree(models, ignore_errors=True)  # there may be room for only one
        write_model(shape, model, layers)
    write_rows(data, rows, length)
    shutil.rmtree(scratch / "cold", ignore_errors=True)
    kernels = scratch / ("cold" if name.endswith("cold") else "triton")
    env = os.environ | {"TRITON_CACHE_DIR": str(kernels)}
    # pip compiles what it installs. On a host without that bytecode, every import compiles anew.
    env |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    env |= {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"} if path else {}
    output = models / "peer" if name.startswith("peer") else calibrated
    command: tuple[object, ...]
    if name.startswith("peer"):
        command = (*PEER, name.removeprefix("peer-"), model, data, output)
    elif name.startswith("verify"):  # of an earlier job's output
        command = (*KVCALIB, "verify", calibrated, "--data", data, "--max-length", length, "--json")
    else:
        shutil.rmtree(output, ignore_errors=True)
        flags = (*flags, *more)
        command = (*KVCALIB, "calibrate", model, "-o", output, "--data", data, "--json", *flags)
    log = scratch / "logs" / f"{name}{tag}"
    figures = measure_process(command, log, env)
    if figures["status"]:
        sys.exit(f"{log.name} ended with status {figures['status']}: see {log}.out and .err.")
    written = 0 if name.startswith("verify") else bytes_written(model, output)
    shutil.rmtree(models / "peer", ignore_errors=True)
    return {"job": f"{name}{tag}"} | figures | {"bytes_written": written}


def beside_older(name: str, scratch: Path, depth: int | None, older: str) -> Iterator[Row]:
    """The job on both, and how far the maxima that set the scales are from the older one's.

    A noise job also runs the older one in float32, to show how far the dtype alone moves them.
    """
    in_float32 = [(older, "-older-float32", "--dtype=float32")] if name.endswith("noise") else []
    maxima = []
    for run in [(older, "-older"), *in_float32, (None, "")]:
        row = run_job(name, scratch, depth, *run)
        layers = json.loads((scratch / "models/calibrated/kvcalib.json").read_text())["layers"]
        maxima.append(np.array([[layer[f"{kind}_amax"] for kind in "qkv"] for layer in layers]))
        if len(maxima) > 1 and not name.startswith("verify"):
            moved = np.abs(maxima[-1] / maxima[0] - 1)
            row |= {"mean_move": f"{moved.mean():.4f}", "largest_move": f"{moved.max():.4f}"}
        yield row


def run_jobs(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.jobs:
        if options.older and name.startswith(BESIDE_OLDER):
            yield from beside_older(name, options.scratch, options.layers, options.older)
        else:
            path = options.peer_path if name.startswith("peer") else None
            yield run_job(name, options.scratch, options.layers, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--layers", type=int, help="cut every model to so many")
    parser.add_argument("--peer-path", help="a folder to put on the peer's PYTHONPATH")
    parser.add_argument("--older", help="a folder with an older kvcalib, for the large jobs")
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    (options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    rows = []
    for row in run_jobs(options):
        print(row, flush=True)
        rows.append(row)
        if options.csv:
            write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
