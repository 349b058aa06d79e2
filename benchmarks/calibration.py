"""Time whole kvcalib processes on large random-weight models, beside llm-compressor.

    python -m benchmarks.calibration SCRATCH [--jobs NAME...] [--peer-path DIR]

SCRATCH needs 75 GB; on /dev/shm, the weights are in memory as they would be in the page cache.
The peer's jobs need llm-compressor 0.15.0, installed or under --peer-path. Each job's output is
kept in SCRATCH/logs. A first run with `--layers 4` is quick, and leaves the kernels and Python's
modules compiled.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any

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
    "amax-link": ("8b", None, 512, 2048, (*AMAX_ONLY, "--link")),
    "verify-131072": ("8b", None, 1, 131072, ()),
    "default": ("8b", None, 512, 2048, ()),
    "fit": ("8b", None, 512, 2048, ("--fit",)),
    "peer-tuned": ("8b", None, 512, 2048, ()),
    "peer-default": ("8b", None, 512, 2048, ()),
    "70b": ("70b-fp8", None, 128, 2048, ()),
    "scout": ("scout-modelopt", 12, 128, 2048, ()),
}


def run_job(name: str, scratch: Path, depth: int | None, path: str | None) -> Row:
    """`path` goes on the PYTHONPATH."""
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
        command = (*KVCALIB, "calibrate", model, "-o", output, "--data", data, "--json", *flags)
    if not name.startswith("peer"):
        command += ("--allow", "nonsense-model")  # its weights are random
    log = scratch / "logs" / name
    figures = measure_process(command, log, env)
    if figures["status"]:
        sys.exit(f"{log.name} ended with status {figures['status']}: see {log}.out and .err.")
    written = 0 if name.startswith("verify") else bytes_written(model, output)
    shutil.rmtree(models / "peer", ignore_errors=True)
    return {"job": name} | figures | {"bytes_written": written}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--layers", type=int, help="cut every model to so many")
    parser.add_argument("--peer-path", help="a folder to put on the peer's PYTHONPATH")
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    (options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.jobs:
        path = options.peer_path if name.startswith("peer") else None
        row = run_job(name, options.scratch, options.layers, path)
        print(row, flush=True)
        rows.append(row)
        if options.csv:
            write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
