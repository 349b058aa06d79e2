"""Quantised weights that SGLang stops on, or leaves unset as it serves on."""

import pytest

import kvcalib
from testkit.models.quantise import quantise
from testkit.models.tiny import edit_tensors, save_model
from tests.oracles.sglang.interpreter import sglang_load

UNSET, STOPS = "weights-mismatch", "load-failure"
SIZES = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 128, "num_hidden_layers": 1}
EXPERTS = {
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
}
# The model type, the format, a tensor of o_proj that is taken out, the code and its message.
CASES = [
    ("llama", "fp8-block", None, UNSET, "renames weight_scale_inv"),
    ("mistral", "fp8-block", None, UNSET, "renames weight_scale_inv"),
    ("phi3", "fp8-block", None, UNSET, "renames weight_scale_inv"),
    ("qwen2", "fp8-block", None, None, None),
    ("qwen3_moe", "fp8-block", None, None, None),
    ("llama", "ct-fp8-block", None, None, None),
    ("llama", "fp8-static", None, None, None),
    ("llama", "fp8-mistral", None, None, None),
    ("qwen2", "fp8-mistral", None, UNSET, "does not load weight_scale_inv"),
    ("qwen3_moe", "fp8-mistral", None, UNSET, "does not load weight_scale_inv"),
    ("llama", "fp8-static", "input_scale", UNSET, "no input_scale"),
    ("llama", "modelopt-fp8", "input_scale", UNSET, "no input_scale"),
    ("llama", "ct-fp8-channel", "weight_scale", UNSET, "no weight_scale"),
    ("llama", "quark-tensor", "weight_scale", UNSET, "no weight_scale"),
    ("mixtral", "modelopt-fp8", None, None, None),
    ("llama", "ct-mxfp4", None, None, None),
    ("qwen3_moe", "ct-mxfp4", None, UNSET, "packed in MXFP4"),
    ("llama", "ct-int8", None, None, None),
    ("llama", "ct-int8-static", None, STOPS, "static int8"),
    ("mixtral", "ct-int8", None, STOPS, "no experts with int8"),
    ("llama", "ct-mxfp8", None, STOPS, "MXFP8"),
    ("llama", "quark-mxfp8", None, STOPS, "MXFP8"),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, made = tmp_path_factory.mktemp("weights"), {}
    for kind in {case[0] for case in CASES}:
        save_model(root / kind, kind, **SIZES, **EXPERTS.get(kind, {}))
    for number, case in enumerate(CASES):
        kind, form, lost, *_ = case
        made[case] = folder = quantise(root / kind, root / str(number), form).folder
        if lost:
            name = f"model.layers.0.self_attn.o_proj.{lost}"
            edit_tensors(folder / "model.safetensors", lambda tensors, name=name: tensors.pop(name))
    return made


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(filter(None, case[:3])))
def test_weights_that_do_not_load_whole_fail_with_their_cause(folders, case):
    *_, code, cause = case
    result = kvcalib.verify(folders[case], static=True, engine="sglang")
    found = [(f.code, str(cause) in f.message) for f in result.findings if f.code in (UNSET, STOPS)]
    assert found == ([(code, True)] if code else [])


def test_the_real_loader_leaves_the_same_ones_unset_or_stops(folders):
    reports = sglang_load(["--model-path", str(folder)] for folder in folders.values())
    outcomes = [(r["unset"] and UNSET) or None if r["loads"] else STOPS for r in reports]
    assert dict(zip(folders, outcomes, strict=True)) == {case: case[3] for case in CASES}


def test_fused_fp8_experts_are_a_doubt(tmp_path):
    model = save_model(tmp_path / "model", "gpt_oss", **EXPERTS["mixtral"])
    folder = quantise(model, tmp_path, "ct-fp8-channel").folder
    doubts = kvcalib.verify(folder, static=True, engine="sglang").doubts
    assert any("fused fp8 experts" in doubt for doubt in doubts)
