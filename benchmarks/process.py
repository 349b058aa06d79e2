"""Run a command, and measure the whole process: its time, and the most memory that it held."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml


def measure_process(
    command: Sequence[object], log: Path, env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """GPU memory is what the driver charges to the process, CUDA's context included.

    Host memory is anonymous memory only: the kernel can drop a mapped file's pages at will.
    Each line of stderr is logged with its time.
    """
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    gpu = host = 0
    start = time.perf_counter()
    with (
        log.with_suffix(".out").open("w") as out,
        subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=subprocess.PIPE, env=env
        ) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        ended = pool.submit(_log_to_the_end, process, log.with_suffix(".err"), start)
        while not ended.done():
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            gpu = max([gpu, *(user.usedGpuMemory for user in users if user.pid == process.pid)])
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                host = max(host, int(status.partition("RssAnon:")[2].split()[0]) * 1024)
            time.sleep(0.1)
    return {
        "status": process.returncode,
        "seconds": round(ended.result() - start, 1),
        "gpu_gib": round(gpu / 2**30, 1),
        "host_gib": round(host / 2**30, 1),
    }


def _log_to_the_end(process: "subprocess.Popen[bytes]", file: Path, start: float) -> float:
    """Returns the time at which the process ended."""
    with file.open("wb", buffering=0) as log:
        for line in process.stderr or ():
            log.write(b"%7.1f %s" % (time.perf_counter() - start, line))
    process.wait()
    return time.perf_counter()


def bytes_written(source: Path, output: Path) -> int:
    """The size of the output's files, less those that share their bytes with the source's."""
    shared = {file.stat().st_ino for file in source.iterdir()}
    return sum(f.stat().st_size for f in output.glob("*") if f.stat().st_ino not in shared)
