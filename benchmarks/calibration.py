"""Time whole kvcalib processes on large random-weight models, beside llm-compressor.

    python -m benchmarks.calibration SCRATCH [--jobs NAME...] [--peer-path DIR]

SCRATCH needs 75 GB; on /dev/shm, the weights are in memory as they would be in the page cache.
The peer's jobs need llm-compressor 0.15.0, installed or under --peer-path. Each job's output is
kept in SCRATCH/logs. A first run with `--layers 2` is quick, and leaves the kernels and Python's
modules compiled.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from kvcalib.checkpoint.contents import open_checkpoint
from testkit.models.large import write_model, write_rows

from .process import bytes_written, measure_process
from .table import write_csv

Row = dict[str, Any]

KVCALIB = (sys.executable, "-m", "kvcalib")
PEER = (sys.executable, Path(__file__).with_name("peer_calibration.py"))
AMAX_ONLY = ("--method", "amax", "--no-verify")
VERDICTS = (0, 1, 3)  # a failed check has still done all the work
ESTIMATE = re.compile(r"(?P<at>\S+) The whole job will take about (?P<count>\S+) (?P<unit>\w+)")
# name: (shape, layers, rows, row length, calibrate's flags). With no rows, the text is built in.
JOBS = {
    "amax-cold": ("8b", None, 512, 2048, AMAX_ONLY),
    "amax": ("8b", None, 512, 2048, AMAX_ONLY),
    "amax-link": ("8b", None, 512, 2048, (*AMAX_ONLY, "--link")),
    "search": ("8b", None, 512, 2048, ("--no-verify",)),
    "verify-131072": ("8b", None, 1, 131072, ()),
    "default": ("8b", None, 512, 2048, ()),
    "align": ("8b", None, 0, 0, ("--align",)),
    "fit": ("8b", None, 0, 0, ("--fit",)),
    "peer-tuned": ("8b", None, 512, 2048, ()),
    "peer-default": ("8b", None, 512, 2048, ()),
    "70b": ("70b-fp8", None, 128, 2048, ()),
    "scout": ("scout-modelopt", 12, 128, 2048, ()),
}


def run_job(name: str, options: argparse.Namespace) -> Row:
    shape, layers, rows, length, flags = JOBS[name]
    scratch, layers, is_peer = options.scratch, options.layers or layers, name.startswith("peer")
    models, data = scratch / "models", scratch / "rows.jsonl"
    model, calibrated = (
        options.model or models / f"{shape}-{layers or 'all'}",
        models / "calibrated",
    )
    if not model.exists():
        shutil.rmtree(models, ignore_errors=True)  # there may be room for only one
        write_model(shape, model, layers)
    write_rows(data, rows, length, open_checkpoint(model).decoder.vocab_size)
    shutil.rmtree(scratch / "cold", ignore_errors=True)
    kernels = scratch / ("cold" if name.endswith("cold") else "triton")
    env = os.environ | {"TRITON_CACHE_DIR": str(kernels)}
    # pip compiles what it installs. On a host without that bytecode, every import compiles anew.
    env |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    if first := options.peer_path if is_peer else options.checkout:
        path = os.pathsep.join(filter(None, [first, env.get("PYTHONPATH")]))
        env |= {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    output = models / "peer" if is_peer else calibrated
    command: tuple[object, ...]
    if is_peer:
        command = (*PEER, name.removeprefix("peer-"), model, data, output)
    elif name.startswith("verify"):  # of an earlier job's output
        command = (*KVCALIB, "verify", calibrated, "--data", data, "--max-length", length)
    else:
        shutil.rmtree(output, ignore_errors=True)
        command = (*KVCALIB, "calibrate", model, "-o", output, *flags)
        command += ("--data", data) if rows else ()
    if not is_peer:
        command += ("--json", *shlex.split(options.flags))
    log = scratch / "logs" / name
    figures = measure_process(command, log, env)
    if figures["status"] not in ((0,) if is_peer else VERDICTS):
        sys.exit(f"{log.name} ended with status {figures['status']}: see {log}.out and .err.")
    written = 0 if name.startswith("verify") else bytes_written(model, output)
    shutil.rmtree(models / "peer", ignore_errors=True)
    return {"job": name} | figures | {"bytes_written": written} | first_estimate(log)


def first_estimate(log: Path) -> Row:
    """What the job first said that it would take, and when it said so."""
    if not (said := ESTIMATE.search(log.with_suffix(".err").read_text(errors="replace"))):
        return {}
    seconds = float(said["count"]) * {"s": 1, "min": 60, "hours": 3600}[said["unit"]]
    return {"estimate": round(seconds), "estimated_after": float(said["at"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--layers", type=int, help="cut every model to so many")
    parser.add_argument("--model", type=Path, help="a folder to use instead of random weights")
    parser.add_argument(
        "--checkout", help="another one, with cli/ and recipes/ linked into kvcalib/"
    )
    parser.add_argument("--flags", default="--allow nonsense-model", help="more for each command")
    parser.add_argument("--peer-path", help="a folder to put on the peer's PYTHONPATH")
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    options = parser.parse_args()
    if options.model and not options.model.is_dir():
        parser.error(f"{options.model} is not a folder")
    (options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.jobs:
        row = run_job(name, options)
        print(row, flush=True)
        rows.append(row)
        if options.csv:
            write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
