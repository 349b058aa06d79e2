"""A token's KL and loss, against torch's own functions in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from kvcalib.evaluation.simulator.scores import kl_and_loss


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
    kl, loss = kl_and_loss(truth, guess, next_ids)
    logs = (x[:, kept].double().log_softmax(-1) for x in (guess, truth))
    expected = kl_div(*logs, reduction="none", log_target=True).sum(-1)
    torch.testing.assert_close(kl, expected.cpu(), atol=2e-6, rtol=1e-4)
    expected = cross_entropy(guess.double(), next_ids, reduction="none")
    torch.testing.assert_close(loss, expected.cpu(), atol=1e-5, rtol=0)
    assert not kl_and_loss(truth, truth, next_ids)[0].any()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_one_bad_logit_spoils_its_token(fault, device):
    truth, guess, next_ids = logits(9000, torch.bfloat16, device)
    guess[3, 8500] = fault
    spoiled = kl_and_loss(truth, guess, next_ids).isnan()
    assert spoiled.tolist() == [[token == 3 for token in range(9)]] * 2
