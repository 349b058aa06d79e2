"""The caches other than fp8: their rounding, their measured check, and NVFP4's scales."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kvcalib
from kvcalib.attention.rounding import rounded
from kvcalib.cache_format import FORMATS, CacheDtype
from kvcalib.errors import OptionError, UnsupportedError
from kvcalib.report.document import render_page
from testkit.models.tiny import save_model
from tests.oracles.vllm import environment_of, loader_command
from tests.support.runs import (
    QUICK,
    SHORT,
    WAIVED,
    calibrated,
    finding,
    rescaled,
    verified,
    written_scales,
)

PER_TOKEN = ("int8_per_token_head", "fp8_per_token_head", "int4_per_token_head")


@pytest.mark.slow
@pytest.mark.parametrize("older", [None, "0.35.0"])
def test_each_format_rounds_as_vllms_own_code_does(tmp_path, older):
    """Heads of 96 are rotated in blocks. The scales let NVFP4's blocks fit, clip and underflow."""
    seeded, cases = torch.Generator().manual_seed(0), []
    for size, scale in ((64, 0.25), (96, 2.0**-7), (128, 64.0)):
        x = torch.randn(6, 2, size, generator=seeded) * torch.randn(size, generator=seeded).exp()
        x[0, 0], x[1, 0], x[2, 0] = 0, 3, x[2, 0] * 1e-7
        x[3, 0, 0] = 200  # every rotated value then has the same sign
        cases.append((x, torch.tensor(scale)))
    torch.save(cases, tmp_path / "in.pt")
    python, loader = loader_command()
    script = Path(loader).with_name("rounding.py")
    files = tmp_path / "in.pt", tmp_path / "out.pt"
    subprocess.run([python, script, *files], env=environment_of(older), check=True)
    for (x, scale), theirs in zip(cases, torch.load(tmp_path / "out.pt"), strict=True):
        assert set(theirs) == {*PER_TOKEN, "nvfp4"}
        for name, expected in theirs.items():
            ours = rounded(x, replace(FORMATS[CacheDtype(name)], spans_zero=not older), scale[None])
            assert (ours - expected).norm() < 1e-3 * (x - expected).norm(), name


def test_verify_measures_a_cache_that_scales_itself(sound, tiny_llama):
    results = [verified(sound, kv_cache_dtype=cache, max_kl=1e-4) for cache in PER_TOKEN]
    int8, fp8, int4 = (result.quality.kl for result in results)
    assert 0 < 4 * int8 < fp8 < int4 / 4
    assert results[0].ok and not results[2].ok and not results[2].advice
    assert "kvcalib compare" in finding(results[2], "high-kl").fix
    assert verified(tiny_llama, kv_cache_dtype=PER_TOKEN[0]).quality.kl == int8
    assert " in int4_per_token_head, " in render_page(results[2], "model")


def test_an_a100_has_no_per_token_fp8(sound):
    def loads(cache):
        return kvcalib.verify(sound, static=True, gpu="a100", kv_cache_dtype=cache, **WAIVED).ok

    assert loads("int8_per_token_head") and not loads("fp8_per_token_head")


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvfp4")
    model = save_model(folder / "model", head_dim=128)
    return calibrated(model, folder / "out", cache_dtype="nvfp4", method=None)


def test_nvfp4s_scales_pass_and_its_config_chooses_that_cache(nvfp4):
    for gpu, rounds_q in (("h100", False), ("b200", True)):
        result = verified(nvfp4, gpu=gpu, max_kl=1)
        launch = result.engines["vllm"]
        assert result.ok and not result.confirmed and launch.kv_cache_dtype == "nvfp4"
        assert "--kv-cache-dtype" not in launch.serve_command
        assert bool(result.quality.layers[0].q) is rounds_q
    assert kvcalib.verify(nvfp4, static=True, kv_cache_dtype="fp8").ok


def test_compare_judges_fp8_on_an_nvfp4_output_with_its_scales(nvfp4):
    result = kvcalib.compare(nvfp4, cache=["fp8"], **SHORT | QUICK | WAIVED)
    launch = result.engines["vllm"]
    assert result.ok and launch.has_scales and "--kv-cache-dtype fp8" in launch.serve_command


def test_scales_of_a_sixth_suit_an_h100s_kernel_and_clip_on_a_b200(nvfp4, tmp_path):
    tight = rescaled(nvfp4, tmp_path / "tight", 1 / 10, "v_scale")
    assert verified(tight, max_kl=1).ok
    clipping = finding(verified(tight, max_kl=1, gpu="b200"), "clipping")
    assert "--cache-dtype nvfp4 --gpu b200" in clipping.fix


def test_an_nvfp4_output_can_be_calibrated_for_fp8_again(nvfp4, tmp_path):
    again = calibrated(nvfp4, tmp_path / "fp8")
    assert kvcalib.verify(again, static=True).engines["vllm"].kv_cache_dtype == "fp8_e4m3"
    assert len(written_scales(again)) == 6
    assert "nvfp4" not in (again / "README.md").read_text()


@pytest.mark.parametrize(
    "flags",
    [{"method": "search"}, {"granularity": "head"}, {"engine": "sglang"}],
    ids=str,
)
def test_what_is_for_fp8_alone_is_refused_with_nvfp4(tiny_llama, tmp_path, flags):
    with pytest.raises(OptionError, match="does not go with"):
        kvcalib.calibrate(tiny_llama, tmp_path / "out", cache_dtype="nvfp4", **flags)


def test_a_gpu_that_cannot_serve_nvfp4_is_refused_with_one_that_can(tmp_path):
    model, options = save_model(tmp_path / "model", head_dim=64), {"cache_dtype": "nvfp4"}
    with pytest.raises(UnsupportedError) as refusal:
        calibrated(model, tmp_path / "out", **options)
    assert "--gpu b200" in refusal.value.fix and not (tmp_path / "out").exists()
    assert written_scales(calibrated(model, tmp_path / "out", gpu="b200", **options))
