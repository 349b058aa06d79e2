"""Calibrating quantised checkpoints, against stock transformers on dequantised copies."""

import json
import re
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvcalib
from kvcalib.errors import ActivationError, CheckpointError, UnsupportedError
from testkit.models.checkpoints import base_model, read_tensors
from testkit.models.quantise import E4M3, FORMS, quantise
from testkit.models.tiny import edit_json, edit_tensors, save_model
from tests.support.fixtures import FIXTURES
from tests.support.runs import WAIVED

pytestmark = pytest.mark.slow

ROWS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (30, 26)]
# A last-bit difference between two float32 runs can flip an 8-bit rounding.
ROUNDED, UNROUNDED = 2e-3, 1e-4
FUSED = ("q_proj|k_proj|v_proj", "gate_proj|up_proj|w1|w3", "q_a_proj|kv_a_proj_with_mqa")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "rows.jsonl"
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ROWS))
    return file


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its sizes leave short blocks at both edges of a matrix."""
    return save_model(tmp_path_factory.mktemp("base"), hidden_size=160, intermediate_size=288)


def calibrated(model, output, data, device="cpu", engine="vllm"):
    """[layers, 2]: the ranges that the written K and V scales cover."""
    options = {"method": "amax", "headroom": 2, "dtype": "float32", "no_verify": True}
    kvcalib.calibrate(model, output, data=data, device=device, engine=engine, **options)
    layers = json.loads((output / "kvcalib.json").read_text())["layers"]
    return 448 / 2 * np.array([layer["k_scale"] + layer["v_scale"] for layer in layers])


def round_like(x, element, span, scale=None, zero_point=0):
    values = x.numpy()
    if span != "static":
        edges = [] if span == "token" else range(span, x.shape[-1], span)
        groups = np.split(np.abs(values), edges, axis=-1)
        amax = [np.broadcast_to(g.max(-1, keepdims=True), g.shape) for g in groups]
        scale = np.concatenate(amax, axis=-1) / np.float32(448 if element == "fp8" else 127)
    steps = values * (1 / np.maximum(np.float32(scale), np.float32(1e-30)))
    if element == "fp8":
        steps = np.clip(steps, -448, 448).astype(E4M3).astype(np.float32)
    else:
        steps = np.clip(np.rint(steps) + zero_point, -128, 127) - zero_point
    return torch.from_numpy(steps * scale).float()


def engine_rounding(stored, inputs, pattern):
    """The rounding of the matrix that is fused from the modules that match `pattern`."""
    names = [
        name for name in stored if re.fullmatch(pattern + "[._](input|activation)_scale", name)
    ]
    if inputs[1] != "static":
        return partial(round_like, element=inputs[0], span=inputs[1])
    scales = np.array([stored[name].item() for name in names], np.float32)
    if inputs[0] != "int8-offset":
        return lambda x: round_like(x, *inputs, scales.max())
    zeros = np.array([stored[n.replace("scale", "zero_point")].item() for n in names], np.float32)
    low, high = (scales * (-128 - zeros)).min(), (scales * (127 - zeros)).max()
    scale = (high - low) / 255
    return lambda x: round_like(x, *inputs, scale, int(-128 - low / scale))


def routed_experts(module, first, second, x, chosen, shares):
    out = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(
        zip(module.gate_up_proj, module.down_proj, strict=True)
    ):
        gate, up = (first(x) @ gate_up.T).chunk(2, dim=-1)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        out += share * (second(module.act_fn(gate) * up) @ down.T)
    return out


def llama4_experts(module, first, second, x):
    x = first(x).unflatten(0, (module.num_experts, -1))
    gate, up = (x @ module.gate_up_proj).chunk(2, dim=-1)
    return (second(module.act_fn(gate) * up) @ module.down_proj).flatten(0, 1)


def stock_ranges(twin, stored=None, inputs=None, experts=True):
    """[layers, 2]: the largest K and V in transformers' own cache, a row at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    rounding = partial(engine_rounding, stored, inputs)
    for name, module in model.named_modules() if inputs else ():
        parent, _, leaf = name.rpartition(".")
        if leaf == "experts" and experts:
            prefix = parent.rpartition(".")[0] + r"\.\w+\.experts\.(\d+\.)?"
            first = rounding(f"{prefix}({FUSED[1]}|gate_up_proj)")
            second = rounding(f"{prefix}(down_proj|w2)")
            forward = llama4_experts if "feed_forward" in name else routed_experts
            module.forward = partial(forward, module, first, second)
        elif f"{name}.weight" in stored and stored[f"{name}.weight"].dtype in (
            torch.float8_e4m3fn,
            torch.int8,
        ):
            fused = next((names for names in FUSED if leaf in names.split("|")), leaf)
            if leaf != "kv_b_proj":
                apply = rounding(rf"{parent}\.({fused})")
                module.register_forward_pre_hook(lambda _, args, apply=apply: apply(args[0]))
    with torch.no_grad():
        caches = [model(torch.tensor([row]), use_cache=True).past_key_values for row in ROWS]
    seen = [[[x.keys.abs().max(), x.values.abs().max()] for x in c.layers] for c in caches]
    return np.array(seen).max(axis=0)


def distance(actual, expected):
    return np.abs(actual / expected - 1).max()


def as_bytes(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def leaves(node, path=()):
    if not isinstance(node, dict):
        return {} if any("kv_cache" in key for key in path) else {path: node}
    return {k: v for key in node for k, v in leaves(node[key], (*path, key)).items()}


def assert_nothing_lost(source, output):
    written = read_tensors(output)
    for name, tensor in load_file(source / "model.safetensors").items():
        if not name.endswith((".k_scale", ".v_scale")):
            assert as_bytes(written[name]) == as_bytes(tensor), name
    for file in source.glob("*config.json"):
        before, after = (json.loads((f / file.name).read_text()) for f in (source, output))
        assert leaves(before).items() <= leaves(after).items()


def assert_verifies(output, data, device, engine="vllm"):
    options = {"data": data, "context": max(map(len, ROWS)), "device": device, "engine": engine}
    result = kvcalib.verify(output, **options, **WAIVED)
    assert result.ok, result.findings
    assert result.quality.kl > 0


@pytest.mark.parametrize("form", [form for form in FORMS if not form.startswith("gptq-")])
def test_scales_match_a_dequantised_copy(form, device, base, data, tmp_path):
    model, inputs = quantise(base, tmp_path, form), FORMS[form].inputs
    engine = "sglang" if form in ("ct-int4-actorder", "awq", "gptq") else "vllm"
    ranges = calibrated(model.folder, tmp_path / "out", data, device, engine)
    expected = stock_ranges(model.twin, load_file(model.folder / "model.safetensors"), inputs)
    # compressed-tensors decompresses NVFP4 to bfloat16 only.
    tolerance = ROUNDED if inputs or form == "ct-nvfp4" else UNROUNDED
    # A GPU sums in another order, which flips more roundings, and each flip causes others.
    tolerance = 2e-2 if inputs and device != "cpu" else tolerance
    assert distance(ranges, expected) < tolerance
    assert distance(ranges[0], expected[0]) < ROUNDED
    assert distance(ranges, stock_ranges(model.twin if inputs else base)) > ROUNDED
    assert_nothing_lost(model.folder, tmp_path / "out")
    assert_verifies(tmp_path / "out", data, device, engine)


def test_weights_ordered_by_group_are_refused_for_vllm(base, data, tmp_path):
    source = quantise(base, tmp_path, "ct-int4-actorder").folder
    with pytest.raises(UnsupportedError, match="no longer takes actorder 'group'"):
        calibrated(source, tmp_path / "out", data)
    assert not (tmp_path / "out").exists()
    calibrated(source, tmp_path / "out", data, engine="sglang")
    result = kvcalib.verify(tmp_path / "out", static=True)
    assert not result.ok and not result.engines["vllm"].loads


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("llama4", "modelopt-fp8"),
        ("llama4", "modelopt-nvfp4"),
        ("qwen3_moe", "fp8-block"),
        ("qwen3_moe", "ct-int4"),
        ("mixtral", "fp8-static"),
        ("deepseek_v3", "fp8-block"),
    ],
)
def test_experts(family, form, device, data, tmp_path):
    model, inputs = quantise(base_model(family), tmp_path, form), FORMS[form].inputs
    ranges = calibrated(model.folder, tmp_path / "out", data, device)
    stored = load_file(model.folder / "model.safetensors")
    expected = stock_ranges(model.twin, stored, inputs)
    if family == "deepseek_v3":  # the latent and the positional key share one scale
        expected = expected.max(axis=1, keepdims=True)
    elif inputs:
        assert distance(stock_ranges(model.twin, stored, inputs, False), expected) > UNROUNDED
    assert distance(ranges, expected) < (2e-2 if inputs and device != "cpu" else UNROUNDED)
    assert_nothing_lost(model.folder, tmp_path / "out")
    assert_verifies(tmp_path / "out", data, device)


def test_scout_with_its_vision_tower_measures_as_its_text_model_does(data, tmp_path):
    whole = quantise(base_model("llama4_mm"), tmp_path, "modelopt-fp8").folder

    def restore_vision(tensors):
        for name in [name for name in tensors if name.startswith("vision_model")]:
            del tensors[name]
        original = load_file(base_model("llama4_mm") / "model.safetensors")
        tensors |= {name: t for name, t in original.items() if name.startswith("vision_model")}

    def keep_text(tensors):
        text = {n.removeprefix("language_model."): t for n, t in tensors.items() if "language" in n}
        tensors.clear()
        tensors |= text

    edit_tensors(whole / "model.safetensors", restore_vision)
    text = shutil.copytree(whole, tmp_path / "text")
    edit_tensors(text / "model.safetensors", keep_text)
    config = json.loads((whole / "config.json").read_text())
    settings = config["text_config"] | {"architectures": ["Llama4ForCausalLM"]}
    settings["quantization_config"] = config["quantization_config"]
    (text / "config.json").write_text(json.dumps(settings))
    ranges = calibrated(whole, tmp_path / "out", data)
    assert distance(ranges, calibrated(text, tmp_path / "text-out", data)) < UNROUNDED


@pytest.mark.parametrize("name", ["llmc-fp8-weights", "llmc-w4a16-weights"])
def test_llm_compressor_weights_get_scales(name, data, tmp_path):
    """The stock model decompresses the weights and rounds the inputs by itself."""
    pytest.importorskip("compressed_tensors")
    source = FIXTURES / f"checkpoints/{name}"
    ranges = calibrated(source, tmp_path / "out", data)
    assert distance(ranges, stock_ranges(source)) < ROUNDED
    assert_nothing_lost(source, tmp_path / "out")
    assert kvcalib.verify(tmp_path / "out", static=True).ok


def test_modelopt_weights_are_measured_with_their_scales(data, tmp_path):
    source = FIXTURES / "checkpoints/modelopt-fp8-kv"
    stored = load_file(source / "model.safetensors")

    def dequantise(tensors):
        for name in [name for name in tensors if f"{name}_scale" in stored]:
            values = stored[name].view(torch.uint8).numpy().view(E4M3).astype(np.float32)
            tensors[name] = torch.from_numpy(values) * stored[f"{name}_scale"]

    twin = tmp_path / "twin"
    twin.mkdir()
    shutil.copyfile((FIXTURES / "checkpoints/base/config.json"), twin / "config.json")
    save_file(
        load_file(FIXTURES / "checkpoints/base/model.safetensors"), twin / "model.safetensors"
    )
    edit_tensors(twin / "model.safetensors", dequantise)
    ranges = calibrated(source, tmp_path / "out", data)
    assert distance(ranges, stock_ranges(twin, stored, ("fp8", "static"))) < ROUNDED
    assert_nothing_lost(source, tmp_path / "out")
    assert kvcalib.verify(tmp_path / "out", static=True).ok


def cache_scales(folder):
    pattern = r"\.([qkv]|output)_(scale|zero_point)$"
    return {n: t.tolist() for n, t in read_tensors(folder).items() if re.search(pattern, n)}


@pytest.mark.parametrize(
    "name", ["llmc-kv-tensor", "llmc-kv-head", "llmc-qkv-head", "modelopt-kv-only"]
)
def test_a_peers_scales_are_ignored_and_replaced(name, data, tmp_path):
    """A config that quantises only the cache leaves the weights plain."""
    calibrated((FIXTURES / "checkpoints/base"), tmp_path / "fresh", data)
    calibrated((FIXTURES / f"checkpoints/{name}"), tmp_path / "again", data)
    assert cache_scales(tmp_path / "again") == cache_scales(tmp_path / "fresh") != {}


@pytest.mark.parametrize("form", ["fp8-static", "ct-fp8-channel", "modelopt-fp8", "quark-tensor"])
def test_our_own_scales_are_ignored_and_replaced(form, base, data, tmp_path):
    source = quantise(base, tmp_path, form).folder
    calibrated(source, tmp_path / "fresh", data)
    kvcalib.calibrate(source, tmp_path / "old", data=data, headroom=9, no_verify=True, device="cpu")
    calibrated(tmp_path / "old", tmp_path / "again", data)
    assert cache_scales(tmp_path / "again") == cache_scales(tmp_path / "fresh")
    assert cache_scales(tmp_path / "again") != cache_scales(tmp_path / "old")


@pytest.mark.parametrize(
    ("form", "extra"),
    [
        ("fp8-dynamic", "input_scale"),
        ("fp8-static", "weight_scale_inv"),
        ("ct-fp8-channel", "weight_zero_point"),
        ("modelopt-nvfp4", "pre_quant_scale"),
    ],
)
def test_an_unused_quantisation_tensor_is_an_error(form, extra, base, data, tmp_path):
    source, name = quantise(base, tmp_path, form).folder, f"model.layers.1.mlp.up_proj.{extra}"
    edit_tensors(source / "model.safetensors", lambda t: t.update({name: torch.ones(1)}))
    with pytest.raises(CheckpointError, match=f"unused weight {name}"):
        calibrated(source, tmp_path / "out", data)
    assert not (tmp_path / "out").exists()


def test_scales_without_their_weight_are_an_error(base, data, tmp_path):
    source, name = quantise(base, tmp_path, "fp8-static").folder, "layers.1.mlp.up_proj.weight"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.pop(f"model.{name}"))
    with pytest.raises(CheckpointError, match=f"lacks the weight model.{name}"):
        calibrated(source, tmp_path / "out", data)


@pytest.mark.parametrize(
    ("role", "value"), [("input_scale", 0.0), ("input_scale", -1.0), ("weight_scale", np.nan)]
)
def test_an_unusable_scale_stops_the_run(role, value, base, data, tmp_path):
    source, name = quantise(base, tmp_path, "fp8-static").folder, "model.layers.0.self_attn.o_proj"
    edit_tensors(source / "model.safetensors", lambda t: t[f"{name}.{role}"].fill_(value))
    with pytest.raises(ActivationError):
        calibrated(source, tmp_path / "out", data)


def test_pickled_weights_are_refused(base, data, tmp_path):
    source = quantise(base, tmp_path, "fp8-static").folder
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match="Pickled"):
        calibrated(source, tmp_path / "out", data)


@pytest.mark.parametrize("form", ["ct-fp8-channel", "ct-int4", "ct-int4-zero-point"])
def test_calibration_does_not_need_compressed_tensors(form, base, data, tmp_path, monkeypatch):
    source = quantise(base, tmp_path / "source", form).folder
    expected = calibrated(source, tmp_path / "with", data)
    for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert (calibrated(source, tmp_path / "without", data) == expected).all()


def test_modelopt_may_have_its_side_file_alone(base, data, tmp_path):
    source = quantise(base, tmp_path, "modelopt-mixed").folder
    expected = calibrated(source, tmp_path / "both", data)
    edit_json(source / "config.json", lambda config: config.pop("quantization_config"))
    assert (calibrated(source, tmp_path / "side", data) == expected).all()


@pytest.mark.parametrize("implementation", ["batched_mm", "eager"])
def test_experts_are_rounded_whichever_implementation_is_chosen(implementation, data, tmp_path):
    """On a GPU, transformers chooses batched_mm for a small batch."""
    folder = quantise(base_model("mixtral"), tmp_path, "fp8-static").folder
    expected = calibrated(folder, tmp_path / "default", data)
    edit_json(folder / "config.json", lambda c: c.update(experts_implementation=implementation))
    assert distance(calibrated(folder, tmp_path / "out", data), expected) < ROUNDED
