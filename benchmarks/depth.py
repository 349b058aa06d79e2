"""How the cost of `calibrate`, with its check, grows with the number of layers.

The layers are tiny, so any work that is quadratic in depth stands out. The figure is the process's
CPU time, which other programs on the machine disturb less than they do the clock.

python -m benchmarks.depth
"""

import tempfile
import time
from pathlib import Path

import torch

import kvcalib

from .tiny_models import save_model

DEPTHS = (32, 320)


def cpu_seconds(layers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), num_hidden_layers=layers)
        start = time.process_time()
        kvcalib.calibrate(model, Path(folder, "out"), samples=2, max_length=32, device="cpu")
        return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)  # idle threads spin, which counts as CPU time
    cpu_seconds(2)  # pays for the imports
    shallow, deep = map(cpu_seconds, DEPTHS)
    print(f"{DEPTHS[0]} layers: {shallow:.1f} s; {DEPTHS[1]} layers: {deep:.1f} s")
    print(f"{DEPTHS[1] // DEPTHS[0]} times the layers take {deep / shallow:.1f} times as long")


if __name__ == "__main__":
    main()
