"""A Llama gets biases when it is fitted for a 4-bit cache."""

import json
import subprocess

import pytest
import torch
import transformers

from testkit.models.checkpoints import read_tensors
from testkit.models.families import load_stock, stock_logits
from tests.oracles.vllm import loader_command
from tests.support.fixtures import FIXTURES
from tests.support.runs import gated

from .test_fit import fitted, outlier_model
from .test_store import ATTENTION, ORACLES

pytestmark = pytest.mark.slow

INT4 = {"cache_dtype": "int4_per_token_head", "no_verify": True, "context": 256}


def test_the_biases_help_and_transformers_loads_them(tmp_path, monkeypatch, device):
    source = outlier_model(tmp_path / "model", num_hidden_layers=1)
    output = fitted(source, tmp_path / "out", **INT4, device=device).output
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        output, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert model.get_parameter(f"{ATTENTION}.k_proj.bias").any()
    for ours, theirs in zip(stock_logits(model), stock_logits(load_stock(source)), strict=True):
        assert torch.allclose(ours, theirs, atol=0.05)

    monkeypatch.setattr("kvcalib.checkpoint.biases._takes_biases", lambda _: False)
    without = fitted(source, tmp_path / "without", **INT4, device=device).output
    ours, theirs = (
        gated(each, tmp_path, reference=source).quality.kl for each in (output, without)
    )
    assert ours < theirs


@pytest.mark.parametrize(
    ("model_type", "cache"), [("llama", "fp8"), ("mistral", "int4_per_token_head")]
)
def test_other_fits_add_none(tmp_path, quick_fit, model_type, cache):
    source = outlier_model(tmp_path / "model", model_type, num_hidden_layers=1)
    output = fitted(source, tmp_path / "out", **INT4 | {"cache_dtype": cache}).output
    assert not any(name.endswith(".bias") for name in read_tensors(output))


def test_vllm_holds_the_biases_whatever_the_weights(tmp_path, quick_fit, kept_edits):
    python, peers = loader_command()[0], FIXTURES / "checkpoints"
    sources = [outlier_model(tmp_path / "model"), peers / "llmc-fp8-weights"]
    sources += [peers / "llmc-w4a16-weights"]
    outputs = [
        fitted(source, tmp_path / f"out-{n}", **INT4 | {"context": 128}).output
        for n, source in enumerate(sources)
    ]
    command = [python, ORACLES / "vllm/qkv.py", "--kv-cache-dtype", INT4["cache_dtype"], *outputs]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    for output, report in zip(outputs, map(json.loads, run.stdout.splitlines()), strict=True):
        assert report["loaded"], report["error"]
        written, held = read_tensors(output), torch.load(f"{output}.vllm")
        biases = torch.cat([written[f"{ATTENTION}.{x}_proj.bias"] for x in "qkv"])
        fused = held[f"{ATTENTION}.qkv_proj.bias"]
        assert torch.equal(fused, biases.to(fused.dtype))
    assert read_tensors(outputs[0])[f"{ATTENTION}.k_proj.bias"].any()
