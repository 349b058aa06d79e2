"""The KL divergence, where an engine lists only its likeliest tokens."""

import torch
from torch import Tensor

LISTED = 64
# The reference's first so many are nearly always in the other's list too.
_COMPARED = 48
_TINY = 1e-9


def estimated_kl(reference: Tensor, ours: Tensor) -> Tensor:
    """Each is [steps, listed, 2]: ids and log-probabilities, the likeliest first.

    By the chain rule, the KL is that of the listed tokens and of all the rest as one, plus the KL
    within the rest. The less likely half of the listed tokens stands in for the last.
    """
    return torch.cat(
        [_kl(*pair) for pair in zip(reference.split(4096), ours.split(4096), strict=True)]
    )


def _kl(reference: Tensor, ours: Tensor) -> Tensor:
    ids, p = reference[:, :_COMPARED].double().unbind(2)
    our_ids, listed = ours.double().unbind(2)
    found, at = (ids[:, :, None] == our_ids[:, None]).max(2)
    # A token that we do not list is no likelier than our last.
    q = listed.gather(1, at).where(found, p.minimum(listed[:, -1:]))
    p_rest, q_rest = ((1 - x.exp().sum(1, keepdim=True)).clamp(min=_TINY).log() for x in (p, q))
    coarse = _divergence(torch.cat([p, p_rest], 1), torch.cat([q, q_rest], 1))
    tails = (x[:, _COMPARED // 2 :].clamp(min=-1e4).log_softmax(1) for x in (p, q))
    kl = (coarse + p_rest[:, 0].exp() * _divergence(*tails)).clamp(min=0)
    return kl.where(~listed.isnan().any(1), torch.nan)


def _divergence(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).where(p.exp() > 0, 0).sum(1)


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


def sampled_kl(error: Tensor) -> Tensor:
    """Its mean is KL(other ‖ truth), over tokens that the other sampled.

    `error` is the other's log-probability of each, less the truth's.
    """
    return ((-error).expm1() + error).clamp(min=0)
