"""`--fit` is advised only with a figure, and that figure is near what the fit then gives."""

import json
import re

import pytest

import kvcalib
from kvcalib.errors import DeviceError
from kvcalib.evaluation.simulator import fit_trial
from tests.calibration.test_fit import outlier_model
from tests.engines.test_overrides import WHOLE
from tests.support.fixtures import FIXTURES
from tests.support.runs import all_codes, calibrated, finding, rescaled, verified, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fit_trials", "quick_fit")]

INT4 = "int4_per_token_head"
STRICT = {"max_kl": 1e-7}


def estimate(result):
    return float(re.search(r"to about ([\d.e-]+)", finding(result, "fit-estimate").message)[1])


@pytest.fixture
def trials(monkeypatch):
    """Every layer keeps `left` of its error. `methods` are those that were tried."""

    class Trials:
        left, methods = 0.5, []

    def error_left(job, rows, method, layers, seed):
        Trials.methods.append(method)
        return dict.fromkeys(layers, Trials.left)

    monkeypatch.setattr(fit_trial, "error_left", error_left)
    return Trials


@pytest.mark.parametrize("cache", ["fp8", INT4])
def test_the_estimate_is_near_what_the_fit_gives(tmp_path, cache):
    model = outlier_model(tmp_path / "model", max_position_embeddings=256)
    text = {"data": write_rows(tmp_path / "held-out.jsonl", [256] * 6, 1), "max_length": 256}
    before = verified(calibrated(model, tmp_path / "a"), kv_cache_dtype=cache, **text | STRICT)
    options = {"data": write_rows(tmp_path / "rows.jsonl", [256] * 6), "samples": 6, "method": None}
    fitted = calibrated(model, tmp_path / "b", fit=True, cache_dtype=cache, **options)
    after = verified(fitted, reference=model, **text).quality.kl
    assert estimate(before) == pytest.approx(after, abs=before.quality.kl / 5)


def test_the_command_has_the_launch_s_cache_and_length(sound, trials):
    result = verified(sound, kv_cache_dtype=INT4, context=64, max_length=64, **STRICT)
    fix = finding(result, "fit-estimate").fix
    assert f"--fit --context 64 --cache-dtype {INT4}" in fix and "--align" not in fix
    assert [(each.fitted_context, each.cache) for each in trials.methods] == [(64, INT4)]
    assert estimate(result) == pytest.approx(result.quality.kl / 2, rel=0.05)


def test_a_small_gain_is_reported_and_not_advised(sound, trials):
    trials.left = 0.9
    result = verified(sound, **STRICT)
    assert "not worth it" in finding(result, "fit-estimate").message
    assert not any("--fit" in each.fix for each in result.findings)


def test_no_trial_runs_for_a_pass_or_where_a_fit_cannot_help(sound, tmp_path, trials):
    fitted = calibrated(sound, tmp_path / "fit", fit=True, method="search", samples=2)
    results = [
        verified(sound),
        verified(rescaled(sound, tmp_path / "clipping", 0.05), **STRICT),
        verified(sound, kv_cache_dtype="int8_per_token_head", max_kl=1e-12),
        verified(fitted, **STRICT),
    ]
    assert [result.ok for result in results] == [True, False, False, False]
    assert not trials.methods
    assert not any("--fit" in each.fix for result in results for each in result.findings)


def test_only_the_edit_that_was_tried_is_advised(sound, tmp_path, trials):
    data = write_rows(tmp_path / "rows.jsonl", [50] * 2)
    aligned = calibrated(sound, tmp_path / "a", align=True, method="search", samples=2)
    quantised = calibrated(FIXTURES / "checkpoints/llmc-fp8-weights", tmp_path / "q", data=data)
    for each in (sound, aligned, quantised):
        fix = finding(verified(each, data=data, **STRICT), "fit-estimate").fix
        assert "--fit" in fix and "--align" not in fix


def test_a_line_s_yarn_has_to_be_in_the_config_that_is_fitted(sound, trials):
    line = ["--max-model-len", "2048", "--hf-overrides", json.dumps(WHOLE)]
    fix = finding(verified(sound, engine_args=line, **STRICT), "fit-estimate").fix
    assert fix.startswith("Move the line's --hf-overrides into config.json")


def test_a_failed_calibration_has_the_estimate(tiny_llama, tmp_path, trials):
    data = write_rows(tmp_path / "rows.jsonl", [200] * 24)
    options = {"data": data, "samples": 2, "context": 200, "device": "cpu"}
    result = kvcalib.calibrate(tiny_llama, tmp_path / "out", **options | STRICT)
    assert estimate(result) < result.quality.kl


def test_a_trial_that_cannot_run_leaves_the_verdict(sound, monkeypatch):
    def out_of_memory(*_):
        raise DeviceError("Out of memory.", "Free the device.")

    monkeypatch.setattr(fit_trial, "error_left", out_of_memory)
    result = verified(sound, **STRICT)
    assert result.verdict == "FAILED" and "fit-estimate" not in all_codes(result)
