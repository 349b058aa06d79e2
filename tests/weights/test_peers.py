"""AWQ, GPTQ and MXFP4 tensors that other people's code packed, against what that code decodes."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.weights import stored_weights
from testkit.models.families import (
    FAMILIES,
    load_stock,
    runner_logits,
    save_family,
    save_rows,
    stock_logits,
)
from testkit.models.quantise import MXFP4, quantise
from testkit.models.tiny import edit_tensors, save_model
from tests.oracles.vllm import loader_command
from tests.support.runs import WAIVED

UP = "model.layers.1.mlp.up_proj"
PACK_IN_VLLM = """
import sys, torch
from safetensors.torch import save_file
from vllm.model_executor.layers.quantization.utils import quant_utils as q
from vllm.scalar_type import scalar_types as types

w = torch.randn(128, 256, generator=torch.Generator().manual_seed(0))
found = {}
twin, values, scales, zeros = q.quantize_weights(w, types.uint4, 32, zero_points=True)
found["awq"] = twin, scales, q.awq_pack(values, 4, 128, 256), q.awq_pack(zeros, 4, 4, 256)
twin, values, scales = q.gptq_quantize_weights(w, types.uint4b8, 32)
found["gptq"] = twin, scales, q.gptq_pack(values, 4, 128, 256)
twin, values, scales = q.gptq_quantize_weights(w, types.uint8b128, -1)
found["gptq-8-bit-channel"] = twin, scales, q.gptq_pack(values, 8, 128, 256)
for form, tensors in found.items():
    named = zip(("twin", "scales", "qweight", "qzeros"), tensors)
    save_file({role: x.contiguous() for role, x in named}, f"{sys.argv[1]}/{form}")
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), intermediate_size=256)


@pytest.fixture(scope="module")
def packed_by_vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    subprocess.run([loader_command()[0], "-c", PACK_IN_VLLM, folder], check=True)
    return folder


def decoded(folder, name):
    stored = load_file(folder / "model.safetensors")
    return stored_weights(open_checkpoint(folder))[name].decode(stored, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["awq", "gptq", "gptq-8-bit-channel"])
def test_what_vllm_packs_decodes_to_its_own_reference(form, packed_by_vllm, base, tmp_path):
    folder, theirs = quantise(base, tmp_path, form).folder, load_file(packed_by_vllm / form)
    twin, own = theirs.pop("twin"), {f"{UP}.{role}": x for role, x in theirs.items()}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(own))
    assert torch.equal(decoded(folder, f"{UP}.weight"), twin.T)


def test_mxfp4_experts_give_the_logits_of_those_that_transformers_decodes(tmp_path):
    model = quantise(save_family(tmp_path / "base", FAMILIES["gpt_oss"]), tmp_path, MXFP4)
    twin = load_file(model.twin / "model.safetensors")
    for name in (f"model.layers.1.mlp.experts.{stack}_proj" for stack in ("gate_up", "down")):
        assert torch.equal(decoded(model.folder, name), twin[name])
    expected = stock_logits(load_stock(model.twin))
    torch.testing.assert_close(runner_logits(model.folder), expected, atol=5e-5, rtol=0)


def test_the_biases_that_autogptq_gave_every_linear_are_left_out(base, tmp_path):
    model = quantise(base, tmp_path, "gptq")
    bias = {f"{UP}.bias": torch.zeros(256)}
    edit_tensors(model.folder / "model.safetensors", lambda tensors: tensors.update(bias))
    expected = stock_logits(load_stock(model.twin))
    torch.testing.assert_close(runner_logits(model.folder), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("gain", [1, 30_000])
def test_where_vllm_takes_no_scales_the_measurement_at_one_decides(gain, base, tmp_path):
    folder = quantise(base, tmp_path, "awq").folder
    name = "model.layers.0.self_attn.v_proj.scales"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[name].mul_(gain))
    assert not kvcalib.verify(folder, static=True).ok
    data = save_rows(tmp_path / "rows.jsonl")
    result = kvcalib.verify(folder, data=data, context=70, device="cpu", **WAIVED)
    codes = {finding.code for finding in result.findings}
    assert result.ok == (gain == 1), result.findings
    assert {"scales-ruled-out", "unit-scale-safe" if gain == 1 else "unit-scale-unsafe"} <= codes
