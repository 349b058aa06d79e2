"""Each rounding and each form of edit, on the patterns that trained weights have."""

import pytest
import torch
from safetensors.torch import load_file

from kvcalib.calibration.edits import find
from kvcalib.calibration.edits.rounding import ROUNDINGS
from kvcalib.errors import UnsupportedError
from kvcalib.runtime.attention import Cached
from testkit.models.checkpoints import read_tensors
from testkit.models.tiny import edit_tensors, save_model

from .test_fit import CONTEXT, SLOW_ROPE, fitted, gated, outlier_model, record


@pytest.mark.parametrize("cache", ROUNDINGS)
@pytest.mark.parametrize("head_dim", [64, 96, 256])
@pytest.mark.parametrize("spread", [0, 1])
def test_the_expected_noise_is_that_of_the_real_rounding(cache, head_dim, spread):
    random = torch.Generator().manual_seed(head_dim)
    sizes = (spread * torch.randn(head_dim, generator=random)).exp()
    tokens = torch.rand(4000, 1, 1, generator=random).exp2()
    k = torch.randn(4000, 1, head_dim, generator=random) * sizes * tokens
    rounding = ROUNDINGS[cache]
    real = (rounding.applied(Cached(k, k, k)).k - k).square()
    assert rounding.variance(k).mean() == pytest.approx(real.mean().item(), rel=0.25)
    if not spread:
        assert (real.sum() / k.square().sum()).sqrt() == pytest.approx(rounding.error, rel=0.3)


@pytest.mark.slow
def test_a_huge_constant_leaves_a_slow_rotary_pair_through_the_bias(tmp_path, device):
    settings = SLOW_ROPE | {"max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    model = save_model(tmp_path / "model", "qwen2", dtype=torch.float32, **settings)
    name = "model.layers.0.self_attn.k_proj.bias"
    edit_tensors(
        model / "model.safetensors", lambda weights: weights[name].view(-1, 32)[:, 14].fill_(60)
    )
    result = fitted(model, tmp_path / "out", device=device, dtype="float32")
    assert result.quality.kl < result.quality.kl_unscaled / 3
    # Mixing alone would spread the constant, and leave it as large against the rest of K.
    before, after = load_file(model / "model.safetensors"), read_tensors(result.output)
    old, new = (w[name].norm() / w[name.replace("bias", "weight")].norm() for w in (before, after))
    assert new < old / 4


def uneven_gemma(folder):
    """As in Gemma 3, a norm's 1 + w is near or at zero in some channels, and huge in others."""
    settings = {"rope_parameters": None, "query_pre_attn_scalar": 32, "num_hidden_layers": 2}
    model = save_model(
        folder, "gemma3_text", dtype=torch.bfloat16, max_position_embeddings=CONTEXT, **settings
    )

    def change(weights):
        for name in (name for name in weights if name.endswith("self_attn.q_norm.weight")):
            q, k = weights[name], weights[name.replace("q_norm", "k_norm")]
            q[[3, 19]], k[[3, 19]] = -1 + 2**-6, 120
            q[[5, 9]], k[[7, 9]] = -1, -1 + 2**-8

    edit_tensors(model / "model.safetensors", change)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["align", "fit"])
def test_uneven_norms_survive_bfloat16_and_gain_in_four_bits(tmp_path, quick_fit, edit):
    model, cache = uneven_gemma(tmp_path / "model"), "int4_per_token_head"
    flags = {"fit": False, edit: True, "cache_dtype": cache, "no_verify": True}
    output = fitted(model, tmp_path / "out", **flags).output
    before, after = (
        gated(each, tmp_path, reference=model, kv_cache_dtype=cache, dtype="float32").quality
        for each in (model, output)
    )
    assert after.kl < before.kl / 4 and after.kl_weights < after.kl / 10


@pytest.mark.slow
def test_a_layer_that_takes_no_edit_keeps_its_weights(tmp_path, monkeypatch, quick_fit):
    model, real = outlier_model(tmp_path / "model"), find.find_target
    monkeypatch.setattr(find, "find_target", lambda step: real(step) if step.layer.index else None)
    (entry,) = record(fitted(model, tmp_path / "out", no_verify=True).output)["alignments"]
    assert {name.split(".")[2] for name in entry["tensors"]} == {"1"}

    monkeypatch.setattr(find, "find_target", lambda step: None)
    with pytest.raises(UnsupportedError, match="finds nothing to edit"):
        fitted(model, tmp_path / "none", no_verify=True)
