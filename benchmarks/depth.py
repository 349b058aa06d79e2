"""How the cost of each command grows with the number of layers.

The layers are tiny, so any work that is quadratic in depth stands out. The figure is the process's
CPU time, which other programs on the machine disturb less than they do the clock.

python -m benchmarks.depth
"""

import tempfile
import time
from pathlib import Path

import torch

from testkit.depth import commands

DEPTHS = (32, 320)


def cpu_seconds(layers: int) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, command in commands(Path(folder), layers).items():
            start = time.process_time()
            command()
            seconds[name] = time.process_time() - start
    return seconds


def main() -> None:
    torch.set_num_threads(1)  # idle threads spin, which counts as CPU time
    cpu_seconds(2)  # pays for the imports
    shallow, deep = map(cpu_seconds, DEPTHS)
    print(f"{'CPU seconds, by layers':26}{DEPTHS[0]:9}{DEPTHS[1]:9}{'ratio':>7}")
    for name in shallow:
        print(f"{name:26}{shallow[name]:9.3f}{deep[name]:9.3f}{deep[name] / shallow[name]:7.1f}")


if __name__ == "__main__":
    main()
