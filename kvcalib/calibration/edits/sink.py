"""An exact edit for 4-bit caches, after which the first token's key rounds well.

Most heads park much of their attention on that token, the sink. Its key is nearly the same in every
text, and so is its rounding error, which can outweigh that of all other keys. But that error is a
matter of luck, which any small factors draw anew. So a few rounds of them are tried, and each head
keeps its best.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvcalib.calibration.sensitivity import Sensitivity

from .maps import HeadMap
from .rope import multiply_pairs
from .rounding import Rounding
from .sites import Target

_SPREADS = (0.08, 0.04, 0.04, 0.02, 0.02, 0.01)  # of each round's gains and angles
_CANDIDATES = 64
# A choice must hold for so many versions of the key, since an engine's differs in its last bits.
_VERSIONS, _JITTER = 32, 2**-8


def settle_sink(
    target: Target, samples: Sequence[Sensitivity], rounding: Rounding, seed: int
) -> HeadMap:
    random, device = torch.Generator().manual_seed(seed), samples[0].k.device
    sinks = torch.stack([samples[n % len(samples)].k[:, 0] for n in range(_VERSIONS)])
    sinks = sinks * (1 + _JITTER * torch.randn(sinks.shape, generator=random)).to(device)
    # By head, what an error e in the key costs is e @ moments @ e.
    reached = torch.cat([sample.by_score[..., :1].float() * sample.q for sample in samples], 1)
    moments = reached.mT @ reached

    def costs(factors: Tensor) -> Tensor:
        """From [candidates, 1, kv_heads, pairs] to [candidates, kv_heads]."""
        keys = multiply_pairs(sinks, target.pairs, factors).flatten(0, 1)
        errors = (rounding.of_cache(keys) - keys).unflatten(0, (len(factors), -1))
        errors = multiply_pairs(errors, target.pairs, 1 / factors)
        by_head = (torch.einsum("cvhd,hde->cvhe", errors, moments) * errors).sum((1, 3))
        return by_head.sum(1, keepdim=True) if target.shared else by_head

    heads, pairs = sinks.shape[1], target.pairs.shape[1]
    best = torch.ones(1, 1, heads, pairs, dtype=torch.complex64, device=device)
    for spread in _SPREADS:
        shape = (2, _CANDIDATES, 1, 1 if target.shared else heads, pairs)
        gains, angles = spread * torch.randn(shape, generator=random)
        steps = torch.polar((gains * target.gains).exp(), angles * target.angles)
        candidates = torch.cat([best, best * steps.to(device)])
        best = candidates.take_along_dim(costs(candidates).argmin(0).view(1, 1, -1, 1), 0)
    return target.multiplying(best[0, 0].cpu())
