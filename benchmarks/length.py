"""The default check of a long context, with a fault that starts near its end.

    python -m benchmarks.length SCRATCH [--layers N] [--start POSITION]

The model has an 8B's shape and random weights. From `--start` on, V is read without its scale, and
the fault is hidden from the probes of the attention path, so that only the gates on the KL see it.
"""

import argparse
import sys
import time
from pathlib import Path
from unittest import mock

from torch import Tensor

import kvcalib
from kvcalib.evaluation import simulator
from testkit.engines.server_faults import Fault
from testkit.faults import planted
from testkit.models.large import write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--layers", type=int, help="cut the model to so many")
    parser.add_argument("--start", type=int, default=100_000)
    options = parser.parse_args()
    model, output = (
        options.scratch / "models" / f"8b-{options.layers or 'all'}",
        options.scratch / "long",
    )
    if not model.exists():
        write_model("8b", model, options.layers)
    written = kvcalib.calibrate(model, output, no_verify=True, link=True, force=True)
    scales = {layer.layer: layer.v_scale[0] for layer in written.engines["vllm"].layers}

    def unscaled(layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        v[:, :, options.start :] /= scales[layer]
        return k, v

    began = time.monotonic()
    with planted(Fault(cache=unscaled)), mock.patch.object(simulator, "advise", return_value=None):
        result = kvcalib.verify(output)
    quality = result.quality
    print(
        f"{result.verdict} in {time.monotonic() - began:.0f} s, to {quality.longest_row:,} tokens"
    )
    for label, bands in (("band", quality.positions), ("over the limit", quality.bad_positions)):
        print(*(f"{label}: {b.start:,} to {b.end:,}, KL {b.kl:.4f}" for b in bands), sep="\n")
    print(*(f"{f.code}: {f.message}" for f in result.findings if f.severity != "info"), sep="\n")
    starts = [band.start for band in quality.bad_positions]
    sys.exit(not (result.verdict == "FAILED" and starts and min(starts) >= options.start))


if __name__ == "__main__":
    main()
