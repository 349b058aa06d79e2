"""What a GPU does with FP8 activations, against the plain arithmetic that a CPU does."""

import pytest
import torch

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.runner import Runner
from kvcalib.weights.rounding import Fp8Weight, Rounding
from kvcalib.weights.scheme import Inputs
from testkit.models.families import FAMILIES, runner_logits, save_family
from testkit.models.quantise import quantise
from testkit.models.tiny import save_model
from testkit.paged import relative_error

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("static", "group"), [(True, None), (False, None), (False, 128)])
@pytest.mark.parametrize("width", [160, 9000])
def test_the_kernel_rounds_as_torch_does(width, static, group, dtype):
    x = torch.randn(3, 37, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, 0], x[1] = 0, x[1] * 300
    inputs, scale = Inputs("fp8", static, group), torch.tensor([0.013])
    on_cpu, on_gpu = (
        Rounding(inputs, "qkv_proj", (scale.to(device),))(x.to(device)).cpu()
        for device in ("cpu", "cuda")
    )
    assert torch.equal(on_gpu, on_cpu)


@pytest.mark.parametrize("form", ["fp8-static", "fp8-dynamic", "ct-fp8-channel", "fp8-block"])
def test_fp8_products_are_as_near_float32_as_16_bit_ones(form, tmp_path, monkeypatch):
    hidden, inner = (256, 384) if form == "fp8-block" else (160, 288)
    base = save_model(tmp_path / "base", "qwen2", hidden_size=hidden, intermediate_size=inner)
    folder, used = quantise(base, tmp_path, form).folder, {}
    truth, times = runner_logits(folder), Fp8Weight.times

    def spy(weight, *args):
        used[weight.values.data_ptr()] = weight  # held, so that no address comes twice
        return times(weight, *args)

    monkeypatch.setattr(Fp8Weight, "times", spy)
    in_fp8 = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert len(used) == 14
    monkeypatch.setattr(Fp8Weight, "can_stand_in", lambda *_: False)
    in_16_bits = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert relative_error(in_fp8, truth) < 1.15 * relative_error(in_16_bits, truth)


@pytest.mark.parametrize("form", ["fp8-static", "fp8-block"])
def test_an_edit_that_is_folded_in_replaces_the_stored_values(form, tmp_path):
    base = save_model(tmp_path / "base", hidden_size=256)
    checkpoint = open_checkpoint(quantise(base, tmp_path, form).folder)
    runner = Runner(checkpoint, Compute(torch.device("cuda", 0), torch.bfloat16), False)
    part, linear = runner.weights.layer(0), runner.layers[0].self_attn.q_proj
    x = torch.randn(2, 9, 256).bfloat16().cuda() * torch.linspace(0.1, 1, 256).bfloat16().cuda()
    with runner.weights.installed(part, runner.weights.read(part)):
        stored, linear.weight.data = linear(x), -linear.weight.data
        assert "forward" in vars(linear) and relative_error(-linear(x), stored) < 0.01


def blocks(x, rows):
    """fp8 values, their scales in tiles of `rows` by 128, and what they stand for."""
    scales = torch.rand(*x.shape[:-2], -(-x.shape[-2] // rows), x.shape[-1] // 128) + 0.5
    spread = scales.repeat_interleave(rows, -2)[..., : x.shape[-2], :].repeat_interleave(128, -1)
    values = x.to(FP8)
    return values.cuda(), scales.cuda(), values.double() * spread


def by_row(x, shared=False):
    scales, values = torch.rand(*x.shape[:-2], 1 if shared else x.shape[-2], 1) + 0.5, x.to(FP8)
    return values.cuda(), scales.cuda(), values.double() * scales


def operands(form, x, weight):
    if form == "block":
        return blocks(x, 1), blocks(weight, 128)
    if form in ("by token", "static"):
        return by_row(x, form == "static"), by_row(weight)
    x, weight = x.bfloat16(), weight.bfloat16()
    return (x.cuda(), None, x.double()), (weight.cuda(), None, weight.double())


@pytest.mark.parametrize(
    ("form", "width", "depth"),
    [
        ("block", 576, 384),
        ("by token", 272, 400),
        ("static", 272, 400),
        ("16-bit", 208, 176),
    ],
)
def test_each_row_meets_its_own_expert(form, width, depth):
    """Of 7 experts, the first, one between and the last get no row, and another gets most."""
    from kvcalib.weights.product import Routes, multiply

    torch.manual_seed(0)
    for tokens, copied in ((1, False), (128, True), (333, False), (1500, True)):
        chosen = torch.tensor([1, 2, 2, 2, 4, 5])[torch.randint(6, (tokens, 3))]
        x, weight = torch.randn(tokens * (3 if copied else 1), depth), torch.randn(7, width, depth)
        (x, x_scales, true_x), (weight, scales, true_weight) = operands(form, x, weight)
        bias, gains = torch.randn(7, width), torch.rand(tokens, 3)
        scales, routes = None if scales is None else (x_scales, scales), Routes(chosen.cuda(), 7)
        out = multiply(x, weight, torch.bfloat16, scales, bias.cuda(), routes, gains.cuda())
        every = (true_x if copied else true_x.repeat_interleave(3, 0)) @ true_weight.mT
        own = (every + bias[:, None])[chosen.flatten(), torch.arange(tokens * 3)]
        expected = own * gains.view(-1, 1)
        assert ((out.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.004


@pytest.mark.parametrize("tokens", [1, 127, 1300])
def test_a_linear_in_blocks_is_the_product_of_what_its_values_stand_for(tokens):
    torch.manual_seed(0)
    x, weight = operands("block", torch.randn(tokens, 384), torch.randn(576, 384))
    out = Fp8Weight(*weight[:2]).times(*x[:2], None).cpu()
    expected = x[2] @ weight[2].T
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.004


@pytest.mark.parametrize(
    ("family", "form", "width", "dtype"),
    [
        ("deepseek_v3", "fp8-block", 256, FP8),
        ("qwen3_moe", "fp8-block", 96, torch.bfloat16),  # up's first block would be gate's last
        ("qwen3_moe", "fp8-static", 96, FP8),
        ("qwen3_moe", "ct-fp8-channel", 96, FP8),
        ("qwen3_moe", None, 96, torch.bfloat16),
        ("gpt_oss", None, 96, torch.bfloat16),
    ],
)
def test_grouped_experts_agree_with_decoded_ones(family, form, width, dtype, tmp_path, monkeypatch):
    """Both get the same tokens and choices, since the least noise may change a router's choice."""
    sizes = {"intermediate_size" if family == "gpt_oss" else "moe_intermediate_size": width}
    folder = save_family(tmp_path / "base", FAMILIES[family], hidden_size=256, **sizes)
    checkpoint = open_checkpoint(quantise(folder, tmp_path, form).folder if form else folder)
    torch.manual_seed(0)
    x, gains = torch.randn(301, 256).bfloat16().cuda(), torch.rand(301, 2).cuda()
    chosen = torch.tensor([0, 1, 3])[torch.rand(301, 3).argsort()[:, :2]].cuda()

    def run():
        runner = Runner(checkpoint, Compute(torch.device("cuda", 0), torch.bfloat16), False)
        part, block = runner.weights.layer(1), runner.layers[1].mlp
        block.forward = block.experts.__call__  # under the hooks that round decoded experts
        with runner.weights.installed(part, runner.weights.read(part)):
            is_grouped = "forward" in vars(block.experts)
            return block(x, chosen, gains), is_grouped, block.experts.gate_up_proj.dtype

    monkeypatch.setattr("kvcalib.runtime.experts._TOKENS_AT_ONCE", 200)
    grouped, *how = run()
    monkeypatch.setattr("kvcalib.runtime.loader.grouped_stacks", lambda *_: ())
    decoded, *plain = run()
    assert how == [True, dtype] and plain == [False, torch.bfloat16]
    # The second product's input is rounded to fp8, where a last bit of the first can tip a value.
    assert relative_error(grouped, decoded) < (0.03 if form else 0.006)
