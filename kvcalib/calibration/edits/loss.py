"""What a fit minimises: the squared error of the layer's own attention output, in two parts.

    change   exact, with nothing rounded
    noise    what rounding is expected to add, in the cache and in the stored weights

The noise is to first order. Taking its expectation, and not a draw of it, gives a far steadier
gradient.

Shapes: h KV heads, n sampled queries times the heads of a group, t keys, d channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import attention_weights, group, ungroup
from kvcalib.runtime.attention import Cached
from kvcalib.runtime.batches import Batch

from .bench import Bench
from .draws import Draw
from .forms import Change
from .maps import LayerEdit
from .rounding import FP8_NOISE
from .sites import Target
from .store import input_moments

# A change of the scores costs more on other text than on the rows that it was learned from.
_CHANGE_WEIGHT = 1.5
_LEFT_BY_FEEDBACK = 1 / 3  # of the noise of rounding weights plainly


@dataclass(frozen=True)
class Turner:
    """RoPE on [heads, tokens, d], in a few operations: `x * cos + (x @ quarter_turn) * sin`."""

    frequencies: Tensor
    quarter_turn: Tensor

    def waves(self, positions: Tensor) -> Tensor:
        """The cosines and the sines, [2, tokens, d]."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()])

    def turn(self, x: Tensor, waves: Tensor) -> Tensor:
        return torch.addcmul(x * waves[0], x @ self.quarter_turn, waves[1])

    def unturned(self, row: Cached) -> Cached:
        waves = self.waves(-torch.arange(len(row.k), device=row.k.device))
        q, k, v = map(_by_head, (row.q, row.k, row.v))
        parts = self.turn(q, waves), self.turn(k, waves), v
        return Cached(*(x.to(row.k.dtype).transpose(0, 1) for x in parts))


@dataclass(frozen=True)
class StoredNoise:
    """What rounding the edited weights adds to Q and K.

    A channel's variance follows the length of its row of weights. `q` and `k`, [heads, d, d], hold
    the products of a head's rows, from which a matrix's new lengths follow.
    """

    q: Tensor
    k: Tensor
    partner: Tensor

    @staticmethod
    def of(
        bench: Bench, edit: LayerEdit, target: Target, turner: Turner, batches: Sequence[Batch]
    ) -> "StoredNoise | None":
        if not (bench.store.noise and target.takes_any_matrix):  # a rotation keeps the lengths
            return None
        sites = {site.kind: site for site in target.projections if not site.is_bias}
        inputs = input_moments(bench.layer, sites["k"].parameter, batches).mean_squares
        inputs, products = inputs * bench.store.noise * _LEFT_BY_FEEDBACK, []
        for site in (sites["q"], sites["k"]):
            rows = site.read(bench.parameter(site.parameter, edit))
            products.append(torch.einsum("i,ihd,ihe->hde", inputs, rows, rows))
        return StoredNoise(products[0], products[1], turner.quarter_turn.abs())

    def variances(self, change: Change) -> tuple[Tensor, Tensor]:
        """Q's and K's, [heads, d], after RoPE has shared them within each pair."""
        pairs = (self.q, change.q), (self.k, change.k)
        q, k = (self._variance(products, matrices) for products, matrices in pairs)
        return q, k

    def _variance(self, products: Tensor, matrices: Tensor) -> Tensor:
        matrices = matrices.repeat_interleave(len(products) // len(matrices), 0)
        variance = (matrices * (products @ matrices)).sum(1)
        return (variance + variance @ self.partner) / 2


@dataclass(frozen=True)
class Loss:
    bench: Bench
    turner: Turner
    variant: Variant
    stored: StoredNoise | None

    def of(self, change: Change, draw: Draw) -> Tensor:
        q, k, v = map(_by_head, (draw.q, draw.k, draw.v))
        at_keys, copies = self.turner.waves(draw.positions), draw.copies_by_query()
        at_queries, turn = at_keys[:, draw.at], self.turner.turn

        def weigh(q: Tensor, k: Tensor) -> Tensor:
            by_token = q.transpose(0, 1), k.transpose(0, 1)
            return attention_weights(*by_token, draw.at, self.variant, copies=copies)

        weights = weigh(turn(q, at_queries), turn(k, at_keys))
        truth = weights @ v
        by_score = self._by_score(weights, v, truth, draw)

        k = k if change.k_mean is None else k - change.k_mean[:, None]
        q, k = turn(_mapped(q, change.q), at_queries), turn(_mapped(k, change.k), at_keys)
        changed = self.bench.projected(ungroup(weigh(q, k) @ v - truth, len(q))).square().sum()
        return _CHANGE_WEIGHT * changed + self._noise(change, q, k, by_score)

    def _noise(self, change: Change, q: Tensor, k: Tensor, by_score: Tensor) -> Tensor:
        rounding, grouped = self.bench.rounding, (len(k), -1, k.shape[2])
        of_q, of_k = FP8_NOISE * rounding.rounds_q * q.square(), rounding.variance(k)
        if self.stored:
            of_q_weights, of_k_weights = self.stored.variances(change)
            of_q, of_k = of_q + of_q_weights[:, None], of_k + of_k_weights[:, None]
        # Each key's rounding is its own, and a query's is the same against all keys.
        noise = q.square().view(grouped) * (by_score.square() @ of_k)
        if rounding.rounds_q or self.stored:
            noise = noise + of_q.view(grouped) * (by_score @ k).square()
        return noise.sum()

    def _by_score(self, weights: Tensor, v: Tensor, attended: Tensor, draw: Draw) -> Tensor:
        """[h, n, t]: the gradient in each score of the output, read along a random direction."""
        weight = self.bench.weight
        directions = draw.readings if weight is None else draw.readings @ weight
        directions = group(directions.view(*draw.q.shape[:2], -1), len(v))
        directions = directions * self.variant.softmax_scale
        centre = (directions * attended).sum(-1, keepdim=True)
        by_score = torch.baddbmm(-centre, directions, v.mT).mul_(weights)
        by_score[..., 0] *= self.bench.rounding.left_of_sink
        # Their squares would be denormal, which slows a CPU's products many times over.
        return torch.nn.functional.hardshrink(by_score, 1e-15)


def _by_head(x: Tensor) -> Tensor:
    """From [tokens, heads, d]. With one layout throughout, no product needs a copy."""
    return x.transpose(0, 1).float().contiguous()


def _mapped(x: Tensor, matrices: Tensor) -> Tensor:
    """[heads, tokens, d] times one matrix for each head, or for each group of heads."""
    return (x.view(len(matrices), -1, x.shape[2]) @ matrices).view_as(x)
