"""What a GPU does with FP8 activations, against the plain arithmetic that a CPU does."""

import pytest
import torch

from kvcalib.weights.rounding import Rounding
from kvcalib.weights.scheme import Inputs
from testkit.models.families import runner_logits
from testkit.models.quantise import quantise
from testkit.models.tiny import save_model
from testkit.paged import relative_error

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize(
    ("form", "products"),
    [("fp8-static", 14), ("fp8-dynamic", 14), ("ct-fp8-channel", 14), ("fp8-block", 0)],
)
def test_fp8_products_are_as_near_float32_as_16_bit_ones(form, products, tmp_path, monkeypatch):
    base = save_model(tmp_path / "base", "qwen2", hidden_size=160, intermediate_size=288)
    folder, used = quantise(base, tmp_path, form).folder, {}
    truth, scaled_mm = runner_logits(folder), torch._scaled_mm

    def spy(x, weight, *args, **named):
        used[weight.data_ptr()] = weight  # held, so that no address comes twice
        return scaled_mm(x, weight, *args, **named)

    monkeypatch.setattr(torch, "_scaled_mm", spy)
    in_fp8 = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert len(used) == products
    monkeypatch.setattr("kvcalib.weights.rounding.Fp8Weight.can_stand_in", lambda *_: False)
    in_16_bits = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert relative_error(in_fp8, truth) < 1.15 * relative_error(in_16_bits, truth)
