"""Checkpoints, records and recipes that a release wrote still open whole."""

import json
import subprocess
import sys

import pytest
import torch

import kvcalib
from testkit.models.checkpoints import read_tensors
from tests.support.runs import all_codes, enough_rows

from . import jobs

pytestmark = pytest.mark.slow

OUTPUTS, RECIPES = jobs.recorded("outputs"), jobs.recorded("recipes")
ON_OWN_DATA = ("checked", "checked-apply")
QUICK = {"no_verify": True, "device": "cpu"}


@pytest.fixture(params=OUTPUTS)
def output(request, tmp_path):
    return jobs.restore_output(request.param, tmp_path / request.param)


def record_of(folder):
    return json.loads((folder / "kvcalib.json").read_text())


def calibration_of(folder):
    """The record of the run that measured a folder's scales, which `apply` keeps inside its own."""
    record = record_of(folder)
    return record["calibration"] if record["command"] == "apply" else record


def assert_same_verdicts(folder, name):
    """But that a release's fit has a doubt: its record does not give the RoPE settings."""
    for engine, verdict in OUTPUTS[name]["verdicts"].items():
        assert verdict["ok"]
        assert jobs.static_verdict(folder, engine) == verdict | {"ok": name != "fit"}
        assert jobs.static_verdict(folder, engine, **waived(name)) == verdict


def waived(name):
    return {"allow": ["fit-unproven"]} if name == "fit" else {}


def assert_same_weights(new, old):
    new, old = read_tensors(new), read_tensors(old)
    for name in (name for name in old if name.endswith(".weight")):
        assert torch.equal(new[name].view(torch.uint8), old[name].view(torch.uint8)), name


def test_an_output_verifies_as_it_did(output, tmp_path):
    assert_same_verdicts(output, output.name)
    assert "stale-record" not in all_codes(kvcalib.verify(output, static=True))
    # The releases stopped at the rows' length, and ran in float32 on a CPU.
    kl = jobs.measured(output, tmp_path, context=96, dtype="float32").quality.kl
    assert kl == pytest.approx(OUTPUTS[output.name]["kl"], rel=0.1)


def test_repairing_an_output_keeps_its_scales_weights_and_history(output, tmp_path):
    engines = list(OUTPUTS[output.name]["verdicts"])
    repaired = kvcalib.apply(output, output, tmp_path / "repaired", engine=engines).output
    assert_same_verdicts(repaired, output.name)
    assert_same_weights(repaired, output)
    new, old = calibration_of(repaired), calibration_of(output)
    old["tokens"].pop("row_hashes", None)
    private = {"recipe", "tokens", "verdict"} if output.name in ON_OWN_DATA else set()
    assert all(new[key] == old[key] for key in old.keys() - private)
    assert bool(new.get("verdict")) == bool(old.get("verdict"))
    assert record_of(repaired)["alignments"] == record_of(output)["alignments"]


@pytest.mark.parametrize("name", ON_OWN_DATA)
def test_old_rows_are_still_recognised_and_never_named_in_a_new_output(name, tmp_path):
    output, data = jobs.restore_output(name, tmp_path / name), tmp_path / "rows.jsonl"
    private = ["patients", *calibration_of(output)["tokens"]["row_hashes"]]
    moved = kvcalib.apply(output, jobs.BASE, tmp_path / "moved").output
    assert not any(w.encode() in file.read_bytes() for w in private for file in moved.iterdir())
    for folder in (output, moved):
        result = kvcalib.verify(folder, data=jobs.write_rows(data, seed=0), device="cpu")
        assert "calibration-rows" in all_codes(result)


def test_an_old_record_still_speaks_for_its_fit(tmp_path):
    result = kvcalib.verify(jobs.restore_output("fit", tmp_path / "fit"), static=True)
    assert any("calibrate measured a KL" in finding.message for finding in result.findings)


def test_an_old_fit_passes_once_it_is_measured_from_its_source(tmp_path):
    output, data = jobs.restore_output("fit", tmp_path / "fit"), enough_rows(tmp_path / "r.jsonl")
    result = kvcalib.verify(output, reference=jobs.BASE, data=data, device="cpu")
    assert result.verdict == "PASSED" and result.confirmed


def test_an_output_s_scales_move_to_another_model(tmp_path):
    output = jobs.restore_output("search", tmp_path / "search")
    kvcalib.apply(output, jobs.CHECKPOINTS / "llmc-fp8-weights", tmp_path / "moved")
    assert_same_verdicts(tmp_path / "moved", "apply")


def test_aligned_scales_are_still_refused_for_unaligned_weights(tmp_path):
    output = jobs.restore_output("align", tmp_path / "align")
    with pytest.raises(kvcalib.KvcalibError, match="align"):
        kvcalib.apply(output, jobs.BASE, tmp_path / "moved")


def test_an_output_recalibrates_in_place(output, tmp_path):
    original = jobs.restore_output(output.name, tmp_path / "original")
    verdicts = OUTPUTS[output.name]["verdicts"]
    options = jobs.SHORT | QUICK | {"method": "amax", "headroom": 8, "engine": list(verdicts)}
    assert kvcalib.calibrate(output, in_place=True, **options, **waived(output.name)).ok
    for engine, old in verdicts.items():
        new = jobs.static_verdict(output, engine, **waived(output.name))
        assert new["ok"] and new["scales"]["0.k_scale"][0] > max(old["scales"]["0.k_scale"])
    assert_same_weights(output, original)
    assert record_of(output)["alignments"] == record_of(original)["alignments"]


def test_an_output_repeats_its_run_as_a_recipe(output, tmp_path, quick_fit):
    model = output if output.name == "side-file" else jobs.BASE
    data = jobs.write_rows(tmp_path / "rows.jsonl", 0) if output.name in ON_OWN_DATA else None
    recipe = {"recipe": output / "kvcalib.json"} | ({"data": data} if data else {})
    result = kvcalib.calibrate(model, tmp_path / "again", **recipe, **QUICK, **waived(output.name))
    assert result.ok and "tokens-differ" not in {finding.code for finding in result.findings}
    new, old = record_of(result.output), calibration_of(output)
    old["tokens"].pop("row_hashes", None)
    if data:
        old["recipe"]["data"], old["tokens"]["origin"] = ["private data"], "private data"
    assert new["recipe"].items() >= (old["recipe"] | {"dtype": old["compute_dtype"]}).items()
    assert new["tokens"].items() >= old["tokens"].items()
    assert new.keys() >= old.keys()
    # V is the one tensor that alignment, whose choices may vary by CPU, leaves as it is.
    expected = [pytest.approx(layer["v_amax"], rel=0.02) for layer in old["layers"]]
    assert [layer["v_amax"] for layer in new["layers"]] == expected


@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_recipe_means_what_it_did_as_a_file_and_by_name(name, tmp_path):
    for index, recipe in enumerate((jobs.RELEASED / f"recipes/{name}.yaml", name)):
        assert jobs.recipe_in_effect(recipe, tmp_path / str(index)).items() >= RECIPES[name].items()


def test_the_recipes_command_lists_them_all():
    listing = subprocess.check_output([sys.executable, "-m", "kvcalib", "recipes"], text=True)
    assert set(listing.split()) >= set(RECIPES)
