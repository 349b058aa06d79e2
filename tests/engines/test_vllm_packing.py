"""Packed weights that stop vLLM whatever the cache is."""

import pytest

import kvcalib
from testkit.models.quantise import quantise
from testkit.models.tiny import edit_json, save_model
from tests.oracles.vllm import vllm_load

AUTO_ROUND = {"quant_method": "auto-round", "data_type": "nv_fp"}
# The format, a change to its config (None drops a key), the dtype, the ranks and the reason.
CASES = [
    ("awq", {}, "auto", 1, None),
    ("awq", {"zero_point": None}, "auto", 1, "zero_point"),
    ("gptq", {"desc_act": None}, "auto", 1, "desc_act"),
    ("gptq", AUTO_ROUND, "auto", 1, "nv_fp"),
    ("awq", {}, "float32", 1, "16 bits"),
    ("awq", {}, "auto", 2, "whole groups"),
]
# GPTQ's layers are built only on a GPU.
READ_ONLY = [
    ("gptq", {}, "auto", 1, None),
    ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "auto", 1, "4 or 8 bits"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), intermediate_size=96)


def packed(base, folder, form, change):
    def edit(config):
        merged = config["quantization_config"] | change
        config["quantization_config"] = {k: v for k, v in merged.items() if v is not None}

    quantise(base, folder, form)
    edit_json(folder / "quantised/config.json", edit)
    return folder / "quantised"


@pytest.mark.parametrize(("form", "change", "dtype", "tp", "reason"), CASES + READ_ONLY)
def test_it_is_a_load_failure_that_names_the_cause(base, tmp_path, form, change, dtype, tp, reason):
    line = ["--kv-cache-dtype", "fp8_per_token_head", "--dtype", dtype, "-tp", tp]
    result = kvcalib.verify(packed(base, tmp_path, form, change), static=True, engine_args=line)
    failures = [f.message for f in result.findings if f.code == "load-failure"]
    assert [reason in message for message in failures] == ([True] if reason else [])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tp"), sorted({case[2:4] for case in CASES}))
def test_the_real_loader_stops_on_the_same_ones(base, tmp_path, dtype, tp):
    cases = [case for case in CASES if case[2:4] == (dtype, tp)]
    folders = [packed(base, tmp_path / str(n), *case[:2]) for n, case in enumerate(cases)]
    reports = vllm_load(folders, "fp8", tp, dtype)
    assert [report["loaded"] for report in reports] == [not case[-1] for case in cases]
    assert not any("Marlin" in str(report["error"]) for report in reports)
