"""Run a command, and measure the whole process: its time, and the most memory that it held."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml


def measure_process(
    command: Sequence[object], log: Path, env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """GPU memory is what the driver charges to the process, CUDA's context included.

    Host memory is anonymous memory only: the kernel can drop a mapped file's pages at will.
    """
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    gpu = host = 0
    start = time.perf_counter()
    with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=env)
        while process.poll() is None:
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            gpu = max([gpu, *(user.usedGpuMemory for user in users if user.pid == process.pid)])
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                host = max(host, int(status.partition("RssAnon:")[2].split()[0]) * 1024)
            time.sleep(0.1)
    return {
        "status": process.returncode,
        "seconds": round(time.perf_counter() - start, 1),
        "gpu_gib": round(gpu / 2**30, 1),
        "host_gib": round(host / 2**30, 1),
    }


def bytes_written(source: Path, output: Path) -> int:
    """The size of the output's files, less those that share their bytes with the source's."""
    shared = {file.stat().st_ino for file in source.iterdir()}
    return sum(f.stat().st_size for f in output.glob("*") if f.stat().st_ino not in shared)
