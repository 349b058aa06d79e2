"""Short calibration runs on tiny models, and ways to spoil what they wrote."""

import json
import shutil
from dataclasses import replace

import numpy as np
from safetensors.torch import load_file

import kvcalib
from kvcalib.findings import Code
from testkit.models.tiny import edit_tensors

SCALE_SHARD = "model-kv-scales.safetensors"
SHORT = {"samples": 4, "max_length": 96}
# A short check in float32 is quick, and free of 16 bits' noise. It raises doubts, and so does a
# random model. With them all waived, `ok` says that nothing failed.
QUICK = {"device": "cpu", "dtype": "float32"}
WAIVED = {"allow": [code.value for code in Code if "doubt" in code.severities]}


def write_rows(file, lengths, seed=0):
    random = np.random.default_rng(seed)
    rows = (random.integers(0, 256, length).tolist() for length in lengths)
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return file


def enough_rows(file, seed=0):
    """Random ids, which no model predicts: so a random one is no worse than the best."""
    return write_rows(file, [260] * 8, seed)


def calibrated(model, output, **options):
    """Calibrate on a little of the built-in corpus, with no measured check."""
    defaults = SHORT | {"method": "amax", "no_verify": True, "device": "cpu"}
    kvcalib.calibrate(model, output, **defaults | options)
    return output


def verified(checkpoint, **options):
    return kvcalib.verify(checkpoint, **SHORT | QUICK | WAIVED | options)


def gated(checkpoint, folder, **options):
    """A check on enough text to be confirmed."""
    data = {"data": enough_rows(folder / "held-out.jsonl", seed=99), "samples": 16}
    return kvcalib.verify(checkpoint, **data | {"device": "cpu"} | options)


def finding(result, code):
    (found,) = {replace(f, layer=None) for f in result.findings if f.code == code}
    return found


def written_scales(folder):
    return {
        name: scale.flatten().tolist() for name, scale in load_file(folder / SCALE_SHARD).items()
    }


def rescaled(checkpoint, output, factor, ending="_scale"):
    """A copy in which the scales whose names end so are multiplied; None removes them."""
    shutil.copytree(checkpoint, output)

    def change(scales):
        for name in [name for name in scales if name.endswith(ending)]:
            scale = scales.pop(name)
            if factor is not None:
                scales[name] = scale * factor

    edit_tensors(output / SCALE_SHARD, change)
    return output


def scale_weights(model, factors):
    """Multiply the weights whose names end in each key."""

    def change(weights):
        for ending, factor in factors.items():
            matching = [name for name in weights if name.endswith(ending)]
            assert matching, ending
            for name in matching:
                weights[name] *= factor

    edit_tensors(model / "model.safetensors", change)
    return model


def codes(result, severity="error"):
    return {finding.code for finding in result.findings if finding.severity == severity}


def all_codes(result):
    return {finding.code for finding in result.findings}


def layers_with(result, code):
    return {finding.layer for finding in result.findings if finding.code == code}
