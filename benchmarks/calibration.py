"""Time whole kvcalib processes on large random-weight models, beside llm-compressor.

    python -m benchmarks.calibration SCRATCH [--jobs NAME...] [--peer-path DIR] [--csv FILE]

SCRATCH needs 75 GB; on /dev/shm, the weights are in memory as they would be in the page cache.
The peer's jobs need llm-compressor 0.15.0, installed or under --peer-path. Each job's output is
kept in SCRATCH/logs.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from .process import bytes_written, measure_process
from .random_model import write_model, write_rows
from .table import write_csv

KVCALIB = (sys.executable, "-m", "kvcalib")
PEER = (sys.executable, Path(__file__).with_name("peer_calibration.py"))
AMAX_ONLY = ("--method", "amax", "--no-verify")
# name: (shape, layers, rows, row length). The first of all finds Triton's cache empty.
JOBS = {
    "amax-cold": ("8b", None, 512, 2048),
    "amax": ("8b", None, 512, 2048),
    "verify-131072": ("8b", None, 1, 131072),
    "default": ("8b", None, 512, 2048),
    "fit": ("8b", None, 512, 2048),
    "peer-tuned": ("8b", None, 512, 2048),
    "peer-default": ("8b", None, 512, 2048),
    "70b": ("70b-fp8", None, 128, 2048),
    "scout": ("scout-modelopt", 12, 128, 2048),
}


def run_job(name: str, scratch: Path, peer_path: str | None) -> dict[str, Any]:
    shape, layers, rows, length = JOBS[name]
    models, data = scratch / "models", scratch / "rows.jsonl"
    model, calibrated = models / shape, models / "calibrated"
    if not model.exists():
        shutil.rmtree(models, ignore_errors=True)  # there may be room for only one
        write_model(shape, model, layers)
    write_rows(data, rows, length)
    env = os.environ | {"TRITON_CACHE_DIR": str(scratch / "triton")}
    output = models / "peer" if name.startswith("peer") else calibrated
    command: tuple[object, ...]
    if name.startswith("peer"):
        command = (*PEER, name.removeprefix("peer-"), model, data, output)
        env |= {"PYTHONPATH": peer_path} if peer_path else {}
    elif name.startswith("verify"):  # of an earlier job's output
        command = (*KVCALIB, "verify", calibrated, "--data", data, "--max-length", length, "--json")
    else:
        shutil.rmtree(output, ignore_errors=True)
        flags = AMAX_ONLY if name.startswith("amax") else ("--fit",) * (name == "fit")
        command = (*KVCALIB, "calibrate", model, "-o", output, "--data", data, "--json", *flags)
    figures = measure_process(command, scratch / "logs" / name, env)
    written = 0 if name.startswith("verify") else bytes_written(model, output)
    shutil.rmtree(models / "peer", ignore_errors=True)
    return {"job": name} | figures | {"bytes_written": written}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peer-path", help="a folder to put on the peer's PYTHONPATH")
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    (options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.jobs:
        rows.append(run_job(name, options.scratch, options.peer_path))
        print(rows[-1], flush=True)
        if options.csv:
            write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
