"""Each command, on a model with any number of tiny layers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import kvcalib
from testkit.models.tiny import save_model


def commands(folder: Path, layers: int) -> dict[str, Callable[[], object]]:
    """Run them in order: the checks read what the search writes."""
    model, output = save_model(folder / "model", num_hidden_layers=layers), folder / "search"
    short = {"samples": 2, "max_length": 32, "device": "cpu"}
    calibrate = partial(kvcalib.calibrate, model, no_verify=True, **short)
    return {
        "calibrate --method amax": partial(calibrate, folder / "amax", method="amax"),
        "calibrate --method search": partial(calibrate, output, method="search"),
        "calibrate --align": partial(calibrate, folder / "align", align=True),
        "verify --static": partial(kvcalib.verify, output, static=True),
        "verify": partial(kvcalib.verify, output, **short),
    }
