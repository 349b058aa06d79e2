"""A token's KL and loss, against torch's own functions in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from kvcalib.attention import exact
from kvcalib.attention.call import Variant
from kvcalib.evaluation.simulator.scores import kl_and_loss
from tests.support.runs import verified


def logits(vocab, dtype, device):
    random = torch.Generator().manual_seed(vocab)
    truth = 4 * torch.randn(9, vocab, generator=random) - 100
    guess = truth + 0.3 * torch.randn(9, vocab, generator=random)
    next_ids = torch.randint(vocab // 2, vocab, [9], generator=random)
    return truth.to(device, dtype), guess.to(device, dtype), next_ids.to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("vocab", [264, 50257])
def test_both_match_torch(vocab, dtype, device):
    truth, guess, next_ids = logits(vocab, dtype, device)
    kept = slice(vocab // 2, None)  # some models rule tokens out
    truth[:, : kept.start] = guess[:, : kept.start] = -torch.inf
    (kl, from_itself), (loss, _) = kl_and_loss(truth, [guess, truth], next_ids)
    logs = (x[:, kept].double().log_softmax(-1) for x in (guess, truth))
    expected = kl_div(*logs, reduction="none", log_target=True).sum(-1)
    torch.testing.assert_close(kl, expected.cpu(), atol=2e-6, rtol=1e-4)
    expected = cross_entropy(guess.double(), next_ids, reduction="none")
    torch.testing.assert_close(loss, expected.cpu(), atol=1e-5, rtol=0)
    assert not from_itself.any()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_one_bad_logit_spoils_its_token(fault, device):
    truth, guess, next_ids = logits(9000, torch.bfloat16, device)
    guess[3, 8500] = fault
    spoiled = kl_and_loss(truth, [guess], next_ids)[:, 0].isnan()
    assert spoiled.tolist() == [[token == 3 for token in range(9)]] * 2


@pytest.mark.parametrize("variant", [{}, {"window": 300}, {"chunk": 700}], ids=str)
@pytest.mark.parametrize("step", [1, 2])
def test_a_long_row_in_tiles_gives_what_the_definition_does(variant, step, monkeypatch):
    torch.manual_seed(0)
    q, k, v = torch.randn(1400, 4, 64), torch.randn(1400, 2, 64), torch.randn(1400, 2, 32)
    arguments = (q[::step], k, v, torch.arange(step - 1, 1400, step), Variant(0.125, **variant))
    tiled = exact.exact_attention(*arguments)
    monkeypatch.setattr(exact, "_LONG_ROW", 1400)
    plain = exact.exact_attention(*arguments)
    assert not torch.equal(tiled, plain) and torch.allclose(tiled, plain, atol=1e-5)


def test_a_cpu_without_bfloat16_units_measures_the_same(sound, monkeypatch):
    def measured(has_units):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_units)
        return verified(sound, dtype="bfloat16").quality

    native, widened = measured(True), measured(False)
    assert widened.kl == pytest.approx(native.kl, rel=0.05)
    assert widened.kl > 1.05 * verified(sound).quality.kl
