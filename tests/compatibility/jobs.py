"""The jobs that record.py ran with the release, and that the tests run again with today's code."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch

import kvcalib
from testkit.engines.server import Engine, serve
from testkit.models.tiny import edit_tensors, save_model
from tests.support.fixtures import FIXTURES

RELEASED = Path(__file__).with_name("released")
CHECKPOINTS = FIXTURES / "checkpoints"
BASE = CHECKPOINTS / "base"
SHORT = {"samples": 4, "max_length": 96, "device": "cpu"}

PEERS = (
    "base",
    "llmc-fp8-weights",
    "llmc-kv-head",
    "llmc-kv-tensor",
    "llmc-qkv-head",
    "llmc-w4a16-weights",
    "modelopt-fp8-kv",
    "modelopt-kv-only",
)
ENGINES = ("vllm", "sglang")
FAMILIES = ("mistral", "qwen2", "qwen3", "phi3", "gemma2", "gpt2")
MODELS = ("base", "llmc-w4a16-weights", "llmc-fp8-weights", "modelopt-fp8-kv", *FAMILIES)
METHODS = {
    "amax": {"method": "amax"},
    "amax-per-head": {"method": "amax", "granularity": "head"},
    "search": {},
    "search-per-head": {"granularity": "head"},
}


def recorded(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def write_rows(file, seed):
    """Token ids from numpy's legacy generator, whose stream never changes."""
    rows = np.random.RandomState(seed).randint(256, size=(4, 96)).tolist()
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return file


def tiny_model(name, folder):
    """A fixture, or a family with weights that no release of torch or transformers can change."""
    if name not in FAMILIES:
        return CHECKPOINTS / name

    def redraw(tensors):
        for key, tensor in tensors.items():
            noise = np.random.RandomState(zlib.crc32(key.encode())).randn(*tensor.shape) * 0.05
            is_norm = tensor.ndim == 1 and key.endswith("weight")
            tensor.copy_(torch.from_numpy(noise + is_norm))

    edit_tensors(save_model(folder, name) / "model.safetensors", redraw)
    return folder


def scales_in_use(engine):
    """From one engine's JSON: `{"0.k_scale": [...], ...}`."""
    names = ("q_scale", "k_scale", "v_scale")
    return {f"{layer['layer']}.{name}": layer[name] for layer in engine["layers"] for name in names}


def calibrated_scales(name, folder):
    """A model's scales by each method."""
    model, data = tiny_model(name, folder / "model"), write_rows(folder / "rows.jsonl", seed=0)
    scales = {}
    for method, options in METHODS.items():
        if name.startswith("modelopt") and "granularity" in options:
            continue  # ModelOpt's format has no per-head scales
        result = kvcalib.calibrate(
            model, folder / method, data=data, no_verify=True, device="cpu", **options
        )
        scales[method] = scales_in_use(result.to_json()["engines"]["vllm"])
    return scales


def static_verdict(checkpoint, engine, **options):
    """What a pipeline acts on. Warnings, notes and the serve command are free to improve."""
    result = kvcalib.verify(checkpoint, engine=engine, static=True, **options).to_json()
    return {
        "ok": result["ok"],
        "errors": sorted({f["code"] for f in result["findings"] if f["severity"] == "error"}),
        "loads": result["engines"][engine]["loads"],
        "kv_cache_dtype": result["engines"][engine]["kv_cache_dtype"],
        "scales": scales_in_use(result["engines"][engine]),
    }


def measured(checkpoint, folder, **options):
    data = write_rows(folder / "held-out.jsonl", seed=1)
    return kvcalib.verify(checkpoint, data=data, device="cpu", **options)


def results_of_each_kind(checkpoint, folder):
    """Together these fill every key of the JSON. `checkpoint` is BASE, calibrated."""
    results = {
        "calibrate": kvcalib.calibrate(BASE, folder / "calibrated", **SHORT),
        "dry-run": kvcalib.calibrate(BASE, folder / "planned", dry_run=True, **SHORT),
        "apply": kvcalib.apply(checkpoint, BASE, folder / "applied"),
        "uncalibrated": kvcalib.verify(BASE, static=True),
        "measured": measured(checkpoint, folder),
    }
    results["advice"] = measured(checkpoint, folder, max_kl=0.9 * results["measured"].quality.kl)
    with serve(Engine(BASE, results["measured"].engines["vllm"].layers)) as url:
        results["server"] = kvcalib.verify(checkpoint, server=url, served_model="tiny", **SHORT)
    return results


def recipe_in_effect(recipe, output):
    """The options that a recipe gives, but for the amount of data, which is cut to save time."""
    kvcalib.calibrate(BASE, output, recipe=recipe, no_verify=True, **SHORT)
    return json.loads((output / "kvcalib.json").read_text())["recipe"]


def restore_output(name, folder):
    """One of the release's outputs, with the files that it shares with a fixture put back."""
    shutil.copytree(RELEASED / "outputs" / name, folder)
    for file, fixture in recorded("outputs")[name]["fixture_files"].items():
        shutil.copy(CHECKPOINTS / fixture, folder / file)
    return folder
