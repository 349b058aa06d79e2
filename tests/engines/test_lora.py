"""Adapters change K and V, and one that was trained on the source does not fit an edit."""

import json

import pytest
import torch
from safetensors.torch import save_file

import kvcalib
from testkit.models import checkpoints as ck
from tests.engines.test_fitted_context import fitted
from tests.support.runs import all_codes, calibrated, finding

CODE = "lora-on-edited-weights"
UNMEASURED = "unmeasured-adapter"
LINES = {
    "vllm": "--enable-lora --max-lora-rank 64 --lora-modules sql=/adapters/a chat=/adapters/b",
    "sglang": "--lora-paths sql=/adapters/a chat=/adapters/b --max-loras-per-batch 2",
}


@pytest.fixture(scope="module")
def aligned(tiny_llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("aligned") / "out"
    return calibrated(tiny_llama, output, method="search", align=True, engine=list(LINES))


def launched(folder, line, **flags):
    return kvcalib.verify(folder, static=True, engine_args=line.split(), **flags)


@pytest.mark.slow
@pytest.mark.parametrize("engine", LINES)
def test_the_finding_names_the_edit_and_the_adapters(aligned, tmp_path, engine):
    for folder, edit in ((aligned, "--align"), (fitted(tmp_path), "--fit")):
        message = finding(launched(folder, LINES[engine], engine=engine), CODE).message
        assert message.startswith(edit) and "(sql, chat)" in message and "/" not in message
    assert launched(aligned, LINES[engine], engine=engine).verdict == "UNCONFIRMED"
    assert launched(aligned, LINES[engine], engine=engine, allow=[CODE, UNMEASURED]).ok


def test_adapters_that_are_loaded_later_count_too(aligned):
    assert CODE in all_codes(launched(aligned, "--enable-lora"))
    assert launched(aligned, "--enable-lora --no-enable-lora").ok


@pytest.mark.parametrize("engine", LINES)
def test_named_adapters_are_a_doubt_until_they_are_measured(tmp_path, engine):
    folder = ck.make_checkpoint(tmp_path / "out")
    (doubt,) = launched(folder, LINES[engine], engine=engine).findings
    assert (doubt.code, doubt.severity) == (UNMEASURED, "doubt") and "(sql, chat)" in doubt.message
    assert ("--run" in doubt.fix) == (engine == "vllm")
    later = "--enable-lora --max-lora-rank 8" + " --lora-target-modules all" * (engine == "sglang")
    assert not launched(folder, later, engine=engine).findings


def save_adapter(folder, module, base="org/source"):
    folder.mkdir()
    ck.write_json(folder / "adapter_config.json", {"base_model_name_or_path": str(base)})
    tensors = {f"base_model.model.{module}.lora_{n}.weight": torch.zeros(2, 2) for n in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("module", "is_own", "severity"),
    [
        ("model.layers.0.self_attn.q_proj", False, "error"),
        ("model.layers.1.self_attn.k_proj", False, "error"),
        ("model.layers.1.self_attn.qkv_proj", False, "error"),
        ("model.layers.0.self_attn.q_proj", True, "doubt"),
        ("model.layers.0.self_attn.v_proj", False, None),
        ("model.vision_tower.layers.0.self_attn.q_proj", False, None),
    ],
)
def test_an_adapter_on_q_or_k_of_edited_weights_is_an_error(tmp_path, module, is_own, severity):
    folder = fitted(tmp_path)
    adapter = save_adapter(tmp_path / "adapter", module, folder if is_own else "org/source")
    as_json = json.dumps({"name": "sql", "path": str(adapter)}, separators=(",", ":"))
    for named in (f"sql={adapter}", as_json):
        result = launched(folder, f"--enable-lora --lora-modules {named}")
        assert {f.severity for f in result.findings if f.code == CODE} == {severity} - {None}
