"""Real weights from the hub, against the peers' scales and vLLM's real loader."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

import kvcalib
from tests.oracles.vllm import loaded_scales, vllm_load
from tests.support.fixtures import FIXTURES
from tests.support.runs import scale_weights

pytestmark = pytest.mark.hub
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SHORT = {"samples": 4, "max_length": 96}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    models = {"smollm2": SMOLLM2, "gpt2": GPT2}
    options = SHORT | {"no_verify": True}
    return {
        name: kvcalib.calibrate(model, folder / name, **options) for name, model in models.items()
    }


def test_amax_matches_both_peers(tmp_path, device):
    golden = json.loads((FIXTURES / "golden/smollm2-scales.json").read_text())
    result = kvcalib.calibrate(
        SMOLLM2,
        tmp_path / "out",
        data=(FIXTURES / "golden/smollm2-tokens.jsonl"),
        method="amax",
        headroom=1,
        dtype="float32",
        device=device,
        no_verify=True,
    )
    for kind in "kv":
        ours = [layer.of(kind)[0] for layer in result.engines["vllm"].layers]
        assert ours == pytest.approx(golden[f"{kind}_scale"], rel=1e-4)


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_the_output_verifies(outputs, name):
    result = kvcalib.verify(outputs[name].output, strict=True, allow=["too-little-text"], **SHORT)
    assert result.ok and result.quality.top1_agreement > 0.85
    assert not any(file.is_symlink() for file in outputs[name].output.iterdir())


def test_vllm_s_loader_holds_exactly_the_written_scales(outputs):
    reports = vllm_load([result.output for result in outputs.values()])
    for result, report in zip(outputs.values(), reports, strict=True):
        assert report["loaded"] and {
            layer["kv_cache_dtype"] for layer in report["layers"].values()
        } == {"fp8"}
        record = json.loads((result.output / "kvcalib.json").read_text())
        names = ("k_scale", "v_scale", "q_scale")
        assert loaded_scales(report) == {
            r["layer"]: {n: r[n] for n in names} for r in record["layers"]
        }


def test_smollm2_with_values_far_outside_fp8_s_range_is_fully_recovered(outputs, tmp_path):
    """Powers of two leave the function as it was, bit for bit."""
    model = tmp_path / "model"
    shutil.copytree(hf_hub_download(SMOLLM2, "config.json").removesuffix("config.json"), model)
    factors = {"k_proj.weight": 128, "q_proj.weight": 1 / 128}
    scale_weights(model, factors | {"v_proj.weight": 2.0**-15, "o_proj.weight": 2.0**15})
    kvcalib.calibrate(model, tmp_path / "out", no_verify=True, **SHORT)
    result, usual = (
        kvcalib.verify(f, **SHORT) for f in (tmp_path / "out", outputs["smollm2"].output)
    )
    assert max(layer.k.amax for layer in result.quality.layers) > 2000
    assert max(layer.v.amax for layer in result.quality.layers) < 0.002
    assert result.ok and result.quality.kl == pytest.approx(usual.quality.kl, rel=0.1)
    assert result.quality.kl_unscaled > 1
    print(result.quality.kl, result.quality.kl_unscaled, usual.quality.kl)
