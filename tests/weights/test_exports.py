"""Checkpoints that ModelOpt, Quark, AutoRound and llm-compressor exported from one base model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import CheckpointError
from kvcalib.weights import stored_weights
from testkit.engines.vllm_cases import loaded_scales
from testkit.models.checkpoints import read_tensors
from testkit.models.tiny import edit_json, edit_tensors
from tests.oracles.vllm import vllm_load
from tests.support.fixtures import FIXTURES
from tests.support.runs import QUICK, WAIVED, codes, write_rows, written_scales

BASE = FIXTURES / "checkpoints/base"
# How far a format's rounding moves a matrix. A wrong order of values or scales moves it by 1.
ERRORS = {"modelopt-mxfp8": 0.03, "quark-mxfp4": 0.13, "auto-round-nvfp4-cache": 0.11}
NAMES = (*ERRORS, "mxfp8", "modelopt-nvfp4-cache", "llmc-rotated")


def exported(name, folder):
    """`mxfp8` is ModelOpt's tensors under MiniMax's config."""
    own = "modelopt-mxfp8" if name == "mxfp8" else name
    shutil.copytree(FIXTURES / "exports" / own, folder)
    for file in BASE.glob("tokenizer*"):
        shutil.copy(file, folder)
    if name == "mxfp8":
        block = {"quant_method": "mxfp8", "ignored_layers": ["lm_head"]}
        edit_json(folder / "config.json", lambda config: config.update(quantization_config=block))
        (folder / "hf_quant_config.json").unlink()
    return folder


def block_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def calibrate(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", [64] * 6)
    options = {"data": data, "samples": 2, "context": 64, "method": "amax"} | QUICK | WAIVED
    return lambda model, output, **more: kvcalib.calibrate(model, output, **options | more)


@pytest.fixture(scope="module")
def results(calibrate, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    return {name: calibrate(exported(name, root / name), root / f"{name}-out") for name in NAMES}


@pytest.mark.parametrize("name", ERRORS)
def test_weights_decode_to_the_originals(name):
    folder = FIXTURES / "exports" / name
    stored = load_file(folder / "model.safetensors")
    weights = stored_weights(open_checkpoint(folder))
    originals = load_file(BASE / "model.safetensors")
    assert weights.keys() == originals.keys()
    for key, original in originals.items():
        error = weights[key].decode(stored, torch.float32) - original.float()
        assert error.norm() / original.float().norm() < ERRORS[name], key


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_is_calibrated_and_measured(name, results):
    assert results[name].ok, results[name].findings
    assert results[name].quality.kl > 0


@pytest.mark.slow
def test_the_real_loader_holds_the_predicted_scales(results, tmp_path):
    side_only = exported("modelopt-mxfp8", tmp_path / "side-only")
    edit_json(side_only / "config.json", lambda config: config.pop("quantization_config"))
    renamed = exported("mxfp8", tmp_path / "renamed")

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)

    edit_tensors(renamed / "model.safetensors", rename)
    sound = [result.output for result in results.values()]
    sound += [FIXTURES / "exports/modelopt-nvfp4-cache"]
    folders = [*sound, side_only, renamed, FIXTURES / "exports/auto-round-nvfp4-cache"]
    for folder, report in zip(folders, vllm_load(folders, "fp8"), strict=True):
        result = kvcalib.verify(folder, static=True, kv_cache_dtype="fp8", **WAIVED)
        vllm = result.engines["vllm"]
        assert result.ok == vllm.loads == report["loaded"] == (folder in sound), report
        predicted = {s.layer: {f"{k}_scale": list(s.of(k)) for k in "kvq"} for s in vllm.layers}
        assert loaded_scales(report) == predicted
        assert all(scales["k_scale"] != [1.0] for scales in predicted.values())


@pytest.mark.slow
def test_mxfp8_declares_its_cache_and_still_needs_the_flag(results):
    assert block_of(results["mxfp8"].output)["kv_cache_quant_algo"] == "FP8"
    assert "--kv-cache-dtype fp8" in results["mxfp8"].engines["vllm"].serve_command


@pytest.mark.parametrize("name", ["mxfp8", "modelopt-mxfp8"])
def test_sglang_runs_mxfp8_only_on_blackwell(name, tmp_path):
    folder = exported(name, tmp_path / name)
    dynamic = {"activation_scheme": "dynamic"}
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(dynamic))
    for gpu, loads in (("h100", False), ("b200", True)):
        result = kvcalib.verify(folder, static=True, engine="sglang", gpu=gpu)
        assert result.engines["sglang"].loads == loads


def test_modelopts_scales_for_an_nvfp4_cache_serve_an_fp8_one(tmp_path):
    folder = FIXTURES / "exports/modelopt-nvfp4-cache"
    assert not codes(kvcalib.verify(folder, static=True, kv_cache_dtype="fp8"))
    assert kvcalib.apply(folder, BASE, tmp_path / "out").ok


@pytest.mark.slow
def test_autorounds_nvfp4_cache_scales_are_replaced(results):
    source = FIXTURES / "exports/auto-round-nvfp4-cache"
    assert "other-cache-format" in codes(kvcalib.verify(source, static=True))
    before = load_file(source / "model.safetensors")
    gone = before.keys() - read_tensors(results[source.name].output).keys()
    assert gone == {f"model.layers.{n}.self_attn.{k}_global_scale" for n in (0, 1) for k in "kv"}


@pytest.mark.slow
def test_rotations_that_are_in_the_weights_change_nothing(results, calibrate, tmp_path):
    source, output = exported("llmc-rotated", tmp_path / "bare"), results["llmc-rotated"].output
    assert block_of(output)["transform_config"] == block_of(source)["transform_config"]
    edit_json(source / "config.json", lambda c: c["quantization_config"].pop("transform_config"))
    calibrate(source, tmp_path / "out", no_verify=True)
    assert written_scales(tmp_path / "out") == written_scales(output)
    assert kvcalib.apply(output, FIXTURES / "exports/llmc-rotated", tmp_path / "again").ok


def test_scales_are_not_moved_across_a_rotation_of_v(tmp_path):
    unrotated, rotated = FIXTURES / "checkpoints/llmc-kv-tensor", FIXTURES / "exports/llmc-rotated"
    with pytest.raises(CheckpointError, match="rotate Q, K or V"):
        kvcalib.apply(unrotated, rotated, tmp_path / "out")
