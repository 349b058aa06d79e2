"""The KL divergence from a distribution that we know to one of which we see only the top."""

import torch
from torch import Tensor

# Below this, one minus the listed probabilities is only their rounding.
_LEAST_REST = 1e-5


def least_kl(truth: Tensor, ids: Tensor, logprobs: Tensor) -> Tensor:
    """The least KL(truth ‖ other) for each step, given the other's likeliest tokens.

    `truth` is [steps, vocab] log-probabilities; `ids` and `logprobs` are [steps, listed]. The
    unlisted tokens count as one, except for the truth's favourite among them: the other cannot
    give it more than its last listed token, which shows up a server that has missed the answer.
    """
    p, q = truth.gather(1, ids).double().exp(), logprobs.double().exp()
    p_rest, q_rest = ((1 - x.sum(1, keepdim=True)).clamp(min=_LEAST_REST) for x in (p, q))
    p_missed = truth.scatter(1, ids, -torch.inf).amax(1, keepdim=True).exp().minimum(p_rest)
    q_missed = (q_rest * p_missed / p_rest).minimum(q.amin(1, keepdim=True))
    p = torch.cat([p, p_missed, p_rest - p_missed], 1).clamp(min=1e-12)
    q = torch.cat([q, q_missed, q_rest - q_missed], 1).clamp(min=1e-12)
    p, q = p / p.sum(1, keepdim=True), q / q.sum(1, keepdim=True)
    return (p * (p / q).log()).sum(1).clamp(min=0).float()
