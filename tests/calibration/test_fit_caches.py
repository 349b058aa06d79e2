"""`--align` and `--fit` for the 4-bit caches: what is written, printed, proved and recorded."""

import json
import math

import pytest

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.formats import quant_method, without_cache
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.errors import OptionError
from testkit.models.quantise import quantise
from testkit.models.tiny import save_model
from tests.support.fixtures import FIXTURES
from tests.support.runs import QUICK, SHORT, calibrated, codes, finding, gated, write_rows

from .test_fit import outlier_model, record
from .test_fit_record import FITTED, fitted

INT4 = "int4_per_token_head"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has fp8 scales, which an edit outdates."""
    folder = tmp_path_factory.mktemp("caches")
    return calibrated(outlier_model(folder / "model", max_position_embeddings=FITTED), folder / "8")


@pytest.fixture(scope="module")
def proved(source):
    return fitted(source, source.parent / "int4", cache_dtype=INT4, max_kl=1)


@pytest.mark.slow
def test_a_fit_for_int4_is_proved_with_that_cache_and_says_so(source, proved, tmp_path):
    launch, written = proved.engines["vllm"], record(proved.output)
    assert proved.confirmed and f"--kv-cache-dtype {INT4}" in launch.serve_command
    assert written["recipe"]["cache_dtype"] == written["alignments"][0]["cache"] == INT4
    unedited = gated(source, tmp_path, kv_cache_dtype=INT4).quality.kl
    assert proved.quality.kl_unscaled == pytest.approx(unedited, rel=0.3)
    assert any("The source with this cache has" in each.message for each in proved.findings)
    card = (proved.output / "README.md").read_text()
    assert f"Q and K weights for an {INT4}" in card and f"MODEL --kv-cache-dtype {INT4}" in card


@pytest.mark.slow
def test_verify_judges_the_printed_launch_and_a_bare_one_has_16_bits(proved):
    again = kvcalib.verify(proved.output, static=True, max_length=FITTED, allow=["fit-unproven"])
    assert again.engines["vllm"].serve_command == proved.engines["vllm"].serve_command
    output = open_checkpoint(proved.output)
    assert not output.scales and "quantization_config" not in output.config
    bare = kvcalib.verify(proved.output, static=True, engine_args=[])
    assert "cache-unquantised" in codes(bare)
    assert not bare.engines["vllm"].kv_cache_dtype.is_quantised


@pytest.mark.slow
def test_int4_s_recorded_loss_fails_no_other_cache(proved, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [FITTED] * 9, seed=99)
    options = {"data": data, "device": "cpu", "max_kl": 0.95 * proved.quality.kl}
    result = kvcalib.compare(proved.output, cache=["fp8", "int8_per_token_head", INT4], **options)
    faults = {each.name: each.faults for each in result.candidates}
    assert result.verdict == "PASSED" and not faults["int8_per_token_head"]
    assert "fit-unproven" in faults[INT4] and "uncalibrated" in faults["fp8 at 1.0"]
    assert f"with {INT4}," in finding(result, "fit-proven").message


@pytest.mark.slow
def test_a_record_repeats_its_cache_and_its_output_takes_fp8_scales_later(source, proved, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [128] * 30)
    plan = kvcalib.calibrate(source, tmp_path / "a", recipe=proved.output, data=data, dry_run=True)
    assert plan.engines["vllm"].kv_cache_dtype == INT4 and not plan.plan.tensor_names
    later = kvcalib.verify(calibrated(proved.output, tmp_path / "fp8"), static=True)
    assert later.engines["vllm"].has_scales and codes(later, "doubt") == {"fit-unproven"}


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["nvfp4", INT4])
def test_an_exact_edit_is_served_with_its_cache(tmp_path, cache):
    model = save_model(tmp_path / "model", head_dim=128)
    output = calibrated(model, tmp_path / "out", align=True, cache_dtype=cache, method=None)
    result = kvcalib.verify(output, static=True)
    assert not codes(result) and result.engines["vllm"].kv_cache_dtype == cache
    assert result.engines["vllm"].has_scales is (cache == "nvfp4")
    # The sink's key was settled for such scales.
    assert all(math.log2(layer["k_scale"][0]).is_integer() for layer in record(output)["layers"])


@pytest.mark.slow
def test_verify_judges_nvfp4_where_only_a_flag_can_select_it(tmp_path):
    source = quantise(save_model(tmp_path / "model", head_dim=128), tmp_path, "ct-fp8-channel")
    output = calibrated(source.folder, tmp_path / "out", cache_dtype="nvfp4")
    result = kvcalib.verify(output, static=True)
    assert "--kv-cache-dtype nvfp4" in result.engines["vllm"].serve_command
    assert result.verdict == "UNCONFIRMED"
    moved = kvcalib.apply(output, output, tmp_path / "fp8").output
    assert kvcalib.verify(moved, static=True).engines["vllm"].kv_cache_dtype.is_fp8


@pytest.mark.slow
def test_compare_judges_an_int4_output_on_a_release_without_that_cache(proved):
    result = kvcalib.compare(
        proved.output, engine="vllm==0.24", **SHORT | QUICK | {"dtype": "auto"}
    )
    assert "int8_per_token_head" in {each.cache for each in result.candidates}


@pytest.mark.slow
def test_a_fit_for_nvfp4_has_scales_and_a_proof(tmp_path):
    model = save_model(tmp_path / "model", head_dim=128, max_position_embeddings=FITTED)
    result = fitted(model, tmp_path / "out", cache_dtype="nvfp4", max_kl=1)
    assert not codes(result) and result.engines["vllm"].has_scales
    assert result.quality.kl > 10 * result.quality.kl_weights
    again = kvcalib.verify(result.output, static=True)
    assert "with nvfp4," in finding(again, "fit-proven").message


@pytest.mark.parametrize(
    "folder", sorted((FIXTURES / "checkpoints").iterdir()), ids=lambda f: f.name
)
def test_without_its_cache_a_peer_s_checkpoint_keeps_its_weights_and_selects_none(folder):
    theirs = open_checkpoint(folder)
    ours = without_cache(theirs)
    has_quantised_weights = "weights" in folder.name or folder.name == "modelopt-fp8-kv"
    assert quant_method(ours) == (quant_method(theirs) if has_quantised_weights else None)
    assert ours.weights.keys() == theirs.weights.keys() and not ours.scales
    assert "kv_cache" not in json.dumps([ours.config, ours.side_config])
    bare = static_check(ours, ["vllm"], Launch(kv_cache_dtype="auto")).predictions["vllm"]
    assert bare.loads and not bare.kv_cache_dtype.is_quantised


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "nothing to calibrate"),
        ({"fit": True, "headroom": 4}, "--headroom"),
        ({"align": True, "method": "amax"}, "--method amax"),
        ({"fit": True, "engine": "sglang"}, "--engine"),
    ],
    ids=str,
)
def test_what_is_about_scales_is_refused_with_int4(tiny_llama, tmp_path, flags, cause):
    with pytest.raises(OptionError, match=cause):
        kvcalib.calibrate(tiny_llama, tmp_path / "out", cache_dtype=INT4, **flags)
