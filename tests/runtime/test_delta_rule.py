"""The fused linear attention, against the rule's definition and against transformers' own."""

import pytest
import torch
from torch.nn.functional import normalize

from testkit.models.families import FAMILIES, runner_logits, save_family
from testkit.paged import relative_error

pytestmark = pytest.mark.gpu


def token_by_token(q, k, v, g, beta):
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


@pytest.mark.parametrize(("k_dim", "v_dim"), [(128, 128), (96, 72)])
@pytest.mark.parametrize(("tokens", "alike"), [(1, 0), (333, 0), (1000, 8)])
def test_the_kernel_follows_the_rule(tokens, alike, k_dim, v_dim):
    """Heads forget at once, slowly or never. Keys that are `alike` are the hard case to solve."""
    from kvcalib.runtime.delta_rule import gated_delta_rule

    torch.manual_seed(0)
    q, k, v = (torch.randn(2, tokens, 3, size) for size in (k_dim, k_dim, v_dim))
    q, k = (x + alike * k[:, :1] for x in (q, k))
    g = -torch.rand(2, tokens, 3) * torch.tensor([20, 0.05, 0])
    inputs = (q.bfloat16(), k.bfloat16(), v.bfloat16(), g, torch.rand(2, tokens, 3).bfloat16())
    out = gated_delta_rule(*(x.cuda() for x in inputs)).cpu()
    expected = token_by_token(*(x.double() for x in inputs))
    for head in range(3):
        assert relative_error(out[:, :, head], expected[:, :, head]) < 0.008


def test_a_hybrid_model_is_as_near_float32_with_it(tmp_path, monkeypatch):
    from kvcalib.runtime import delta_rule

    folder, calls = save_family(tmp_path, FAMILIES["qwen3_next"], mlp_only_layers=[0, 1, 2, 3]), []
    truth, real = runner_logits(folder), delta_rule.gated_delta_rule
    monkeypatch.setattr(delta_rule, "gated_delta_rule", lambda *x: calls.append(1) or real(*x))
    fused = runner_logits(folder, device="cuda", dtype="bfloat16")
    count = len(calls)
    monkeypatch.setattr(delta_rule, "WIDEST_KEY", 0)
    stock = runner_logits(folder, device="cuda", dtype="bfloat16")
    assert 0 < count == len(calls)
    assert relative_error(fused, truth) < 1.15 * relative_error(stock, truth)
