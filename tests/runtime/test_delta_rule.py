"""The fused linear attention, against the rule's definition and against transformers' own."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu

from testkit.models.families import FAMILIES, runner_logits, save_family
from testkit.paged import relative_error

pytestmark = pytest.mark.gpu


def token_by_token(q, k, v, g, beta):
    q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    q, k = normalize(q, dim=-1) * k.shape[-1] ** -0.5, normalize(k, dim=-1)
    state, out = q.new_zeros(len(q), *k.shape[2:], v.shape[3]), []
    for query, key, value, decay, rate in zip(
        *(x.unbind(1) for x in (q, k, v, g, beta)), strict=True
    ):
        state = state * decay.exp()[..., None, None]
        written = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * written[:, :, None]
        out.append((query[..., None] * state).sum(2))
    return torch.stack(out, 1)


@pytest.mark.parametrize(("k_dim", "v_dim", "group"), [(128, 128, 3), (96, 72, 1)])
@pytest.mark.parametrize(("tokens", "alike"), [(1, 0), (333, 0), (1000, 8)])
def test_the_kernel_follows_the_rule(tokens, alike, k_dim, v_dim, group):
    """Heads forget at once, slowly or never. Keys that are `alike` are the hard case to solve."""
    from kvcalib.runtime.delta_rule import gated_delta_rule

    torch.manual_seed(0)
    (q, k), v = torch.randn(2, 2, tokens, 6 // group, k_dim), torch.randn(2, tokens, 6, v_dim)
    q, k = (x + alike * k[:, :1] for x in (q, k))
    g = -torch.rand(2, tokens, 6) * torch.tensor([20, 0.05, 0] * 2)
    inputs = (q.bfloat16(), k.bfloat16(), v.bfloat16(), g, torch.rand(2, tokens, 6).bfloat16())
    out = gated_delta_rule(*(x.cuda() for x in inputs)).cpu()
    expected = token_by_token(*(x.double() for x in inputs))
    for head in range(6):
        assert relative_error(out[:, :, head], expected[:, :, head]) < 0.008


@pytest.mark.parametrize(("tokens", "channels"), [(2, 8192), (77, 200)])
def test_the_convolution_is_torchs(tokens, channels):
    from kvcalib.runtime.elementwise import causal_convolution

    torch.manual_seed(0)
    x, weight = torch.randn(3, tokens, channels).bfloat16(), torch.randn(channels, 4).bfloat16()
    whole = conv1d(x.mT.float(), weight[:, None].float(), padding=3, groups=channels)
    out = causal_convolution(x.cuda(), weight.cuda()).cpu()
    assert relative_error(out, silu(whole[..., :tokens]).mT) < 0.003


def test_a_hybrid_model_is_as_near_float32_with_it(tmp_path, monkeypatch):
    from kvcalib.runtime import delta_rule, elementwise, fused

    folder = save_family(tmp_path, FAMILIES["qwen3_next"], mlp_only_layers=[0, 1, 2, 3])
    truth, steps = runner_logits(folder), []
    for module, name in [
        (delta_rule, "gated_delta_rule"),
        (elementwise, "causal_convolution"),
        (fused, "_gated_norm"),
    ]:
        steps.append(Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, steps[-1])
    ours = runner_logits(folder, device="cuda", dtype="bfloat16")
    (count,) = {step.call_count for step in steps}
    monkeypatch.setattr(fused, "fused_steps", nullcontext)
    stock = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert count > 0 and {step.call_count for step in steps} == {count}
    assert relative_error(ours, truth) < 1.15 * relative_error(stock, truth)
