"""Time the commands that need no torch, as whole processes.

python -m benchmarks.static
"""

import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from testkit.models.hollow import write_hollow_checkpoint

RUNS = 7


def median_seconds(*arguments: str) -> float:
    def run() -> None:
        command = [sys.executable, "-m", "kvcalib", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    return statistics.median(timeit.repeat(run, number=1, repeat=RUNS))


def main() -> None:
    print(f"--help: {median_seconds('--help'):.2f} s")
    for layers, experts in ((80, 0), (60, 256)):
        with tempfile.TemporaryDirectory() as folder:
            write_hollow_checkpoint(Path(folder), layers, experts)
            seconds = median_seconds("verify", folder, "--static")
        print(f"verify --static, {layers} layers, {experts} experts: {seconds:.2f} s")


if __name__ == "__main__":
    main()
