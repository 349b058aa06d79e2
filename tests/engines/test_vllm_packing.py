"""Packed weights that stop vLLM whatever the cache is."""

from dataclasses import replace

import pytest

import kvcalib
from testkit.engines.vllm_cases import loaded_scales
from testkit.models.checkpoints import base_model
from testkit.models.quantise import FORMS, quantise
from testkit.models.tiny import edit_json, edit_tensors, save_model
from tests.oracles.vllm import vllm_load
from tests.support.runs import calibrated, layers_with

AUTO_ROUND = {"quant_method": "auto-round", "data_type": "nv_fp"}
# The format, a change to its config (None drops a key), the dtype, the ranks and the reason.
CASES = [
    ("awq", {}, "auto", 1, None),
    ("awq", {"zero_point": None}, "auto", 1, "zero_point"),
    ("gptq", {"desc_act": None}, "auto", 1, "desc_act"),
    ("gptq", AUTO_ROUND, "auto", 1, "nv_fp"),
    ("awq", {}, "float32", 1, "16 bits"),
    ("awq", {}, "auto", 2, "whole groups"),
    ("mxfp8", {}, "auto", 1, None),
    ("mxfp8", {}, "float32", 1, "only in bfloat16"),
    ("mxfp8", {}, "auto", 2, "do not split"),
    ("mxfp8", {"moe_quant_algo": "INT4"}, "auto", 1, "packed NVFP4"),
    ("quark-mxfp4", {}, "auto", 1, None),
    ("quark-mxfp4", {}, "auto", 2, "do not split"),
    ("quark-mxfp8", {}, "auto", 1, None),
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


@pytest.mark.parametrize("form", ["modelopt-fp8", "fp8-static"])
def test_static_inputs_need_their_scales(base, tmp_path, form):
    """ModelOpt calls its export FP8 even with the input quantisers turned off."""
    folder = packed(base, tmp_path, form, {})
    assert not layers_with(kvcalib.verify(folder, static=True), "weights-mismatch")
    name = "model.layers.1.self_attn.o_proj.input_scale"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(name))
    assert layers_with(kvcalib.verify(folder, static=True), "weights-mismatch") == {1}


@pytest.fixture(scope="module")
def w8a16(base, tmp_path_factory):
    """Each folder with KV scales, and the releases that load it."""
    root = tmp_path_factory.mktemp("w8a16")
    form = FORMS["modelopt-fp8-w8a16"]
    layers = {
        name: {"quant_algo": "W8A16_FP8"}
        for name in FORMS["modelopt-mixed"].config["quantized_layers"]
    }
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    mixed = replace(form, config=form.config | mixed, side=None)
    dense, mixed = (quantise(base, root / str(n), f).folder for n, f in enumerate((form, mixed)))
    experts = quantise(base_model("mixtral"), root / "experts", form).folder
    outputs = [calibrated(folder, folder.with_name("out")) for folder in (dense, mixed)]
    return dict.fromkeys(outputs, ("0.36",)) | {experts: ()}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.35", "0.36"])
def test_w8a16_fp8_passes_from_0_36_on_unless_it_has_experts(w8a16, release):
    for folder, loading in w8a16.items():
        result = kvcalib.verify(folder, static=True, engine=f"vllm=={release}.0")
        assert result.ok == result.engines["vllm"].loads == (release in loading)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.35", "0.36"])
def test_the_real_loaders_agree_on_w8a16_fp8(w8a16, release):
    reports = vllm_load(w8a16, older=None if release == "0.36" else f"{release}.0")
    for (folder, loading), report in zip(w8a16.items(), reports, strict=True):
        assert report["loaded"] == (release in loading), report["error"]
        held = [scales["k_scale"] for scales in loaded_scales(report).values()]
        layers = (
            kvcalib.verify(folder, static=True, engine=f"vllm=={release}.0").engines["vllm"].layers
        )
        assert held == [list(scales.k_scale) for scales in layers]


def test_autorounds_own_nvfp4_is_sent_to_the_export_that_loads(base, tmp_path):
    result = kvcalib.verify(packed(base, tmp_path, "gptq", AUTO_ROUND), static=True)
    (failure,) = (f for f in result.findings if f.code == "load-failure")
    assert "llm_compressor" in failure.fix and not result.engines["vllm"].loads


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tp"), sorted({case[2:4] for case in CASES}))
def test_the_real_loader_stops_on_the_same_ones(base, tmp_path, dtype, tp):
    cases = [case for case in CASES if case[2:4] == (dtype, tp)]
    folders = [packed(base, tmp_path / str(n), *case[:2]) for n, case in enumerate(cases)]
    reports = vllm_load(folders, "fp8", tp, dtype)
    assert [report["loaded"] for report in reports] == [not case[-1] for case in cases]
    assert not any("Marlin" in str(report["error"]) for report in reports)
