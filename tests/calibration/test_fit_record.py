"""What a fit's record proves, when its source is not at hand."""

import json
import shutil

import pytest

import kvcalib
from kvcalib.calibration.edits import fit
from tests.support.runs import all_codes, codes, finding, gated, write_rows

from .test_fit import outlier_model

pytestmark = pytest.mark.slow

FITTED = 256
INT8 = {"kv_cache_dtype": "int8_per_token_head"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return outlier_model(tmp_path_factory.mktemp("fit") / "model", max_position_embeddings=FITTED)


def fitted(source, output, **options):
    data = write_rows(output.parent / "rows.jsonl", [128] * 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fit.EFFORT, "cpu", fit.Effort(steps=30, scores=1 << 16))
        return kvcalib.calibrate(
            source, output, fit=True, data=data, samples=4, device="cpu", **options
        )


@pytest.fixture(scope="module")
def proved(source):
    result = fitted(source, source.parent / "fit")
    assert result.confirmed and edit_cost(result) > 0
    return result


def edit_cost(result):
    return result.quality.kl_weights - result.quality.kl_floor


def changed(output, folder, config=None, record=None):
    shutil.copytree(output, folder / "changed")
    for name, change in (("config.json", config), ("kvcalib.json", record)):
        if change:
            file = folder / "changed" / name
            change(document := json.loads(file.read_text()))
            file.write_text(json.dumps(document))
    return folder / "changed"


def without_config_fingerprint(record):
    del record["config_fingerprint"]


@pytest.mark.parametrize("cache", ["int4_per_token_head", "int8_per_token_head"])
def test_the_edit_s_cost_counts_against_the_limit_for_every_cache(proved, tmp_path, cache):
    alone = gated(proved.output, tmp_path, kv_cache_dtype=cache)
    assert alone.confirmed and "fit-proven" in codes(alone, "info")
    own = max(alone.quality.kl, alone.quality.kl_decode)
    limit = own + edit_cost(proved) / 2
    result = gated(proved.output, tmp_path, kv_cache_dtype=cache, max_kl=limit)
    assert "fit-unproven" in codes(result) and "high-kl" not in codes(result)


@pytest.mark.parametrize(
    "in_step", [False, True], ids=["the worst part", "errors that point the same way"]
)
def test_little_room_for_the_edit_is_a_doubt(proved, tmp_path, in_step):
    alone, edit = gated(proved.output, tmp_path, **INT8).quality, edit_cost(proved)
    own = max(alone.kl, alone.kl_decode)
    limit = 0.95 * (own**0.5 + edit**0.5) ** 2 if in_step else 1.01 * (own + edit)
    result = gated(proved.output, tmp_path, max_kl=limit, **INT8)
    assert result.verdict == "UNCONFIRMED" and codes(result, "doubt") == {"fit-unproven"}


@pytest.mark.parametrize("record", [None, without_config_fingerprint], ids=["new", "released"])
def test_a_proof_holds_only_for_its_rope_settings(proved, tmp_path, record):
    def faster(config):
        config["rope_parameters"]["rope_theta"] = 100

    output = changed(proved.output, tmp_path, faster, record)
    repaired = kvcalib.apply(output, output, tmp_path / "repaired").output
    for result in (gated(output, tmp_path), kvcalib.verify(repaired, static=True)):
        assert not result.ok and "fit-unproven" in codes(result, "doubt")
        assert "fit-proven" not in all_codes(result)


@pytest.mark.parametrize("record", [None, without_config_fingerprint], ids=["new", "released"])
@pytest.mark.parametrize("claim", [{"kvcalib_fitted_context": 1024}, {}], ids=["raised", "removed"])
def test_a_fit_holds_only_for_the_context_in_its_record(source, proved, tmp_path, claim, record):
    def longer(config):
        del config["kvcalib_fitted_context"]
        config |= claim | {"max_position_embeddings": 1024}

    output = changed(proved.output, tmp_path, longer, record)
    result = kvcalib.verify(output, static=True)
    assert codes(result) == {"beyond-fitted-context"}
    assert f"kvcalib_fitted_context to {FITTED}" in finding(result, "beyond-fitted-context").fix
    capped = kvcalib.verify(output, static=True, context=FITTED)
    assert not codes(capped) and codes(capped, "doubt") == {"fit-unproven"}


@pytest.mark.parametrize(
    ("line", "holds"),
    [
        (["--hf-overrides", '{"max_position_embeddings": 128}'], True),
        (["--hf-overrides", '{"sliding_window": 64}'], False),
        (["--hf-overrides", '{"partial_rotary_factor": 0.5}'], False),
        (["--hf-config-path", "elsewhere"], False),
    ],
    ids=str,
)
def test_a_proof_holds_only_for_the_config_that_is_served(proved, line, holds):
    """The doubt about the flag goes under --run, whose 16-bit reference has the edit too."""
    result = kvcalib.verify(proved.output, static=True, engine_args=line, allow=["unmodelled-flag"])
    assert result.ok is holds and ("fit-unproven" in codes(result, "doubt")) is not holds


def test_a_fit_is_not_its_own_source_once_its_config_hides_it(proved, tmp_path):
    output = changed(proved.output, tmp_path, lambda config: config.pop("kvcalib_fitted_context"))
    assert codes(gated(output, tmp_path, reference=output), "doubt") == {"fit-unproven"}


def test_fp8_s_recorded_loss_fails_no_other_cache(proved, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [FITTED] * 9, seed=99)
    options = {"data": data, "device": "cpu", "max_kl": 0.95 * proved.quality.kl}
    result = kvcalib.compare(proved.output, cache=["fp8", "int8_per_token_head"], **options)
    faults = {each.name: each.faults for each in result.candidates}
    assert result.verdict == "PASSED" and not faults["int8_per_token_head"]
    assert "fit-unproven" in faults["fp8 with its scales"]


def test_a_proof_that_stopped_short_passes_as_it_was_allowed_or_from_its_source(
    source, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("kvcalib.evaluation.inputs.TESTED_ON_CPU", FITTED // 2)
        short = fitted(source, tmp_path / "out", allow=["length-untested"])
    assert short.ok and not short.confirmed
    alone = gated(short.output, tmp_path)
    assert alone.verdict == "UNCONFIRMED" and codes(alone, "doubt") == {"length-untested"}
    assert "--reference SOURCE" in finding(alone, "length-untested").fix
    allowed = gated(short.output, tmp_path, allow=["length-untested"])
    assert allowed.verdict == "PASSED" and not allowed.confirmed
    followed = gated(short.output, tmp_path, reference=source)
    assert followed.verdict == "PASSED" and followed.confirmed
