"""Decoding and rounding, a tensor at a time, and what is refused from the headers alone."""

from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import CheckpointError, UnsupportedError
from kvcalib.weights import rounding, stored_weights
from kvcalib.weights.activations import round_inputs
from kvcalib.weights.decode import unpack_fp4, unpack_integers
from kvcalib.weights.rounding import Rounding
from kvcalib.weights.scheme import Inputs
from testkit.models.checkpoints import base_model
from testkit.models.quantise import E2M1, FORMS, quantise, transformed
from testkit.models.tiny import edit_json, edit_tensors, save_model

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), hidden_size=160, intermediate_size=288)


def plan(folder):
    return stored_weights(open_checkpoint(folder))


def activations(*shape):
    random = torch.Generator().manual_seed(0)
    return torch.randn(*shape, generator=random) * torch.rand(*shape[:-1], 1, generator=random) * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [(None, form) for form in FORMS] + [("llama4", "modelopt-fp8"), ("llama4", "modelopt-nvfp4")],
)
def test_weights_decode_to_their_twins(family, form, device, base, tmp_path):
    model = quantise(base_model(family) if family else base, tmp_path, form)
    stored = load_file(model.folder / "model.safetensors", device)
    twin, weights = load_file(model.twin / "model.safetensors"), plan(model.folder)
    assert weights.keys() == twin.keys()
    assert sorted(part for weight in weights.values() for part in weight.parts) == sorted(stored)
    # compressed-tensors decompresses NVFP4 to bfloat16 only.
    close = {"rtol": 2**-7 if form == "ct-nvfp4" else 0, "atol": 0}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for name, weight in weights.items():
            decoded = weight.decode(stored, dtype).cpu().to(dtype)
            assert torch.allclose(decoded, twin[name].to(dtype), **close), name


def test_every_fp4_byte():
    packed = torch.arange(256, dtype=torch.uint8)
    codes = torch.stack((packed % 16, packed // 16), dim=-1).flatten().numpy()
    assert unpack_fp4(packed, torch.float32).tolist() == codes.view(E2M1).astype(float).tolist()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 3), (16, 32), (33, 65)])
def test_integers_that_compressed_tensors_packs_unpack_unchanged(shape, bits, axis, device):
    library = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    random, half = torch.Generator().manual_seed(0), 2 ** (bits - 1)
    values = torch.randint(-half, half, shape, generator=random, dtype=torch.int8)
    packed = library.pack_to_int32(values, bits, packed_dim=axis)
    ours = unpack_integers(packed.to(device), bits, shape, axis).cpu()
    assert ours.dtype == torch.int8 and ours.tolist() == values.tolist()


def test_fp8_blocks_decode_as_transformers_does(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    wide = save_model(tmp_path / "base", hidden_size=256, intermediate_size=384)
    folder = quantise(wide, tmp_path, "fp8-block").folder
    stored, name = load_file(folder / "model.safetensors"), f"{UP}.weight"
    parts = stored[name], stored[f"{name}_scale_inv"]
    stock = Fp8Dequantize(None)._dequantize_one(*parts, torch.float32)
    assert torch.equal(plan(folder)[name].decode(stored, torch.float32), stock)


def test_stacked_experts_with_other_scales_are_refused(tmp_path):
    folder = quantise(base_model("llama4"), tmp_path, "modelopt-fp8-channel").folder
    with pytest.raises(UnsupportedError, match="stacked experts"):
        plan(folder)


@pytest.mark.parametrize(
    "inputs",
    [
        Inputs("fp8", True),
        Inputs("fp8", False),
        Inputs("fp8", False, 128),
        Inputs("int8", True),
        Inputs("int8", False),
        Inputs("int8", True, symmetric=False),
        Inputs("int8", False, symmetric=False),
    ],
    ids=str,
)
def test_rounding_matches_compressed_tensors(inputs):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    x = activations(3, 20, 256)
    args = QuantizationArgs(
        type="float" if inputs.element == "fp8" else "int",
        strategy="tensor" if inputs.static else "group" if inputs.group else "token",
        group_size=inputs.group,
        dynamic=not inputs.static,
        symmetric=inputs.symmetric,
    )
    scale, zero_point = torch.tensor([0.03125]), torch.tensor([0 if inputs.symmetric else 17])
    ours = Rounding(inputs, "", (scale,), () if inputs.symmetric else (zero_point,))(x)
    if not inputs.static:
        scale, zero_point = compute_dynamic_scales_and_zp(x, args, nn.Identity())
        if inputs.element == "int8" and inputs.symmetric:
            scale = scale * 127.5 / 127  # vLLM maps the largest value to 127
    theirs = fake_quantize(x, scale, zero_point, args)
    # Dividing, rather than multiplying by the reciprocal, can round a near tie the other way.
    assert (~torch.isclose(ours, theirs, rtol=1e-5, atol=0)).sum() <= 2
    assert torch.isclose(ours, x, rtol=1e-5, atol=0).float().mean() < 0.02


@pytest.mark.parametrize(
    "inputs", [Inputs("fp8", True), Inputs("fp8", False, 128), Inputs("int8", False)], ids=str
)
def test_rounding_is_by_token_and_exact_in_16_bits(inputs, device, monkeypatch):
    x = activations(4, 9, 200).bfloat16()
    x[1, 2], x[2, 3, 4] = 0, 3e4
    scales = torch.tensor(0.011, device=device), torch.tensor([0.013], device=device)
    tokens = x.flatten(0, 1).to(device, torch.float32)
    alone = [Rounding(inputs, "", scales)(token).cpu() for token in tokens]
    monkeypatch.setattr(rounding, "_ELEMENTS_AT_ONCE", 1000)
    given = x.to(device, copy=True)
    together = Rounding(inputs, "", scales)(given).cpu()
    assert (together != torch.stack(alone).view(x.shape).bfloat16()).float().mean() < 2e-3
    assert together.isfinite().all() and together.dtype == x.dtype
    assert together[2, 3, 4].item() == pytest.approx(
        448 * 0.013 if inputs.static else 3e4, rel=0.01
    )
    assert torch.equal(given.cpu(), x)


class Block(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.experts = product, nn.Module()
        self.experts.down_proj = nn.Parameter(activations(2, 8, 8), requires_grad=False)

    def forward(self, x):
        return self.product(x, self.experts.down_proj)


def test_experts_whose_product_cannot_be_seen_are_refused():
    hidden = Block(lambda x, weight: torch.einsum("eti,eio->eto", x, weight))
    model = nn.ModuleDict({"seen": Block(torch.bmm), "hidden": hidden})
    x, by_token = activations(2, 3, 8), Rounding(Inputs("fp8", False), "")
    weight = model.seen.experts.down_proj
    with ExitStack() as undo:
        round_inputs(model, {f"{name}.experts.down_proj": by_token for name in model}, {}, undo)
        assert torch.equal(model.seen(x), by_token(x) @ weight)
        with pytest.raises(UnsupportedError, match=r"hidden\.experts\.down_proj"):
            model.hidden(x)
        with pytest.raises(RuntimeError):
            model.seen(x[0])
        assert not torch.equal(x @ weight, by_token(x) @ weight)
    assert torch.equal(model.seen(x), x @ weight)


@pytest.mark.parametrize(
    ("form", "role"),
    [
        ("fp8-static", "weight_scale"),
        ("fp8-static", "input_scale"),
        ("fp8-block", "weight_scale_inv"),
        ("ct-fp8-channel", "weight_scale"),
        ("ct-int8-offset", "input_zero_point"),
        ("ct-int4-zero-point", "weight_zero_point"),
        ("ct-int4-actorder", "weight_g_idx"),
        ("ct-nvfp4", "weight_global_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("quark-channel", "weight_scale"),
        ("fp8-mistral", "activation_scale"),
        ("ct-mxfp4", "weight_scale"),
        ("awq", "qzeros"),
        ("gptq", "scales"),
        ("gptq-desc-act", "g_idx"),
    ],
)
def test_a_missing_or_misshapen_companion_is_an_error(form, role, base, tmp_path):
    folder, name = quantise(base, tmp_path, form).folder, f"{UP}.{role}"

    def reshape(tensors):
        tensor = tensors[name]
        tensors[name] = tensor.T.contiguous() if tensor.ndim == 2 else tensor.repeat(2)

    edit_tensors(folder / "model.safetensors", reshape)
    with pytest.raises(CheckpointError, match=f"{name} is .* but the config calls for"):
        plan(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(name))
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        plan(folder)


@pytest.mark.parametrize("form", ["fp8-static", "ct-fp8-channel", "modelopt-fp8", "quark-tensor"])
def test_tensors_and_config_must_agree_on_what_is_quantised(form, base, tmp_path):
    folder = quantise(base, tmp_path, form).folder
    quantised = (folder / "model.safetensors").read_bytes()

    def restore(tensors):
        for name in [name for name in tensors if name.startswith(UP)]:
            del tensors[name]
        tensors[f"{UP}.weight"] = torch.zeros(288, 160)

    def ignore(config):
        block = config["quantization_config"]
        block[next(k for k in ("ignore", "ignored_layers", "exclude") if k in block)].append(UP)

    edit_tensors(folder / "model.safetensors", restore)
    with pytest.raises(CheckpointError, match=f"{UP}.weight is F32, but .* quantises it"):
        plan(folder)
    edit_json(folder / "config.json", ignore)
    assert plan(folder)[f"{UP}.weight"].input_rounding is None
    (folder / "model.safetensors").write_bytes(quantised)
    with pytest.raises(CheckpointError, match="leaves it unquantised"):
        plan(folder)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(CheckpointError, match="leaves it unquantised"):
        plan(folder)


def group(**changes):
    own = FORMS["ct-fp8-channel"].config["config_groups"]["group_0"]
    return {"config_groups": {"group_0": own | changes}}


MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
CT = "ct-fp8-channel"


@pytest.mark.parametrize(
    ("form", "change", "error", "words"),
    [
        *(
            ("fp8-static", {"quant_method": method}, UnsupportedError, method)
            for method in ("bitsandbytes", "fbgemm_fp8")
        ),
        ("awq", {"version": "gemv"}, UnsupportedError, "AWQ weights other than"),
        ("awq", {"group_size": 64}, CheckpointError, "calls for"),
        ("awq", {"modules_to_not_convert": ["up_proj"]}, CheckpointError, "leaves it unquantised"),
        ("awq", {"quant_method": "gptq"}, CheckpointError, "calls for"),
        ("gptq", {"bits": 3}, UnsupportedError, "3-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, UnsupportedError, "marlin"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, CheckpointError, "up_proj.scales"),
        ("gptq", {"dynamic": {"-:.*up_proj": {}}}, CheckpointError, "leaves it unquantised"),
        ("ct-int4", {"quant_method": "mxfp4"}, CheckpointError, "leaves it unquantised"),
        ("fp8-block", {"activation_scheme": "static"}, UnsupportedError, "activation_scheme"),
        ("fp8-block", {"weight_block_size": [128, 0]}, CheckpointError, "weight_block_size"),
        ("fp8-block", {"weight_block_size": [64, 64]}, CheckpointError, "calls for"),
        (CT, transformed(input="Linear"), UnsupportedError, "rotations"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, UnsupportedError, "sparsity"),
        (CT, group(weights=MXFP4, format="mxfp6-pack-quantized"), UnsupportedError, "mxfp6"),
        (CT, group(input_activations=MXFP4), UnsupportedError, "4-bit float inputs"),
        (CT, group(output_activations=MXFP4), UnsupportedError, "outputs"),
        (CT, group(weights=None), UnsupportedError, "inputs are quantised"),
        (CT, group(targets=["re:("]), CheckpointError, "pattern"),
        (CT, {"config_groups": ["Linear"]}, CheckpointError, "config_groups"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, UnsupportedError, "W4A8_AWQ"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, CheckpointError, "calls for nvfp4"),
        ("modelopt-fp8", {"quantization": {"quant_algo": "NVFP4"}}, CheckpointError, "disagree"),
        ("mxfp8", {"moe_quant_algo": "NVFP4"}, UnsupportedError, "experts are NVFP4"),
        ("quark-tensor", {"algo_config": [{"name": "rotation"}]}, UnsupportedError, "rotations"),
        (
            "quark-tensor",
            {"layer_quant_config": {"*up_proj": {"weight": {"dtype": "fp4"}}}},
            UnsupportedError,
            "fp4",
        ),
    ],
)
def test_other_configs_are_refused(form, change, error, words, base, tmp_path):
    folder = quantise(base, tmp_path, form).folder
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(error, match=words):
        plan(folder)
