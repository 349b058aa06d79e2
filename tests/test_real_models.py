"""Real weights from the hub, against the peers' scales and vLLM's real loader."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from testkit.engines.vllm_cases import loaded_scales
from testkit.models.families import runner_logits
from tests.oracles.vllm import vllm_load
from tests.support.fixtures import FIXTURES
from tests.support.peer import needs_peer, run_with_peer
from tests.support.runs import scale_weights

pytestmark = pytest.mark.hub
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SHORT = {"samples": 4, "context": 96, "allow": "too-little-text"}
# Groups of 64, since 128 does not divide SmolLM2's width.
PACK_INT4 = """
import sys, torch, transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
weights = {"num_bits": 4, "strategy": "group", "group_size": 64}
groups = {"int4": {"targets": ["Linear"], "weights": weights}}
recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"])
oneshot(model=model, recipe=recipe, output_dir="packed")
model = transformers.AutoModelForCausalLM.from_pretrained("packed", dtype=torch.float32)
torch.save(model(torch.arange(100, 132)[None]).logits[0].detach(), "logits.pt")
"""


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
    result = kvcalib.verify(outputs[name].output, strict=True, **SHORT)
    assert result.ok and result.quality.top1_agreement > 0.85
    assert not any(file.is_symlink() for file in outputs[name].output.iterdir())


def test_vllm_s_loader_holds_exactly_the_written_scales(outputs):
    assert_vllm_holds_the_scales([result.output for result in outputs.values()])


def assert_vllm_holds_the_scales(folders):
    for folder, report in zip(folders, vllm_load(folders), strict=True):
        assert report["loaded"] and {
            layer["kv_cache_dtype"] for layer in report["layers"].values()
        } == {"fp8"}
        record = json.loads((folder / "kvcalib.json").read_text())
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


@needs_peer
def test_smollm2_that_llm_compressor_packed_to_int4_is_calibrated_and_verified(tmp_path):
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    run_with_peer(PACK_INT4, source, tmp_path)
    packed = tmp_path / "packed"
    assert "model.layers.0.self_attn.k_proj.weight_packed" in open_checkpoint(packed).weights
    ours = runner_logits(packed, [np.arange(100, 132, dtype=np.int32)])
    torch.testing.assert_close(ours, torch.load(tmp_path / "logits.pt"), atol=1e-3, rtol=0)
    result = kvcalib.calibrate(packed, tmp_path / "out", **SHORT)
    assert result.ok and result.quality.top1_agreement > 0.85, result.findings
    assert_vllm_holds_the_scales([result.output])
