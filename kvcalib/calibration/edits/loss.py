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
from kvcalib.calibration.sensitivity import gradient_by_score
from kvcalib.runtime.attention import Cached
from kvcalib.runtime.batches import Batch

from .bench import Bench
from .draws import Draw
from .forms import Change
from .maps import LayerEdit
from .rope import Rope, multiply_adjacent
from .rounding import FP8_NOISE
from .sites import Target
from .store import input_moments

# A change of the scores costs more on other text than on the rows that it was learned from.
_CHANGE_WEIGHT = 1.5
_LEFT_BY_FEEDBACK = 1 / 3  # of the noise of rounding weights plainly


@dataclass(frozen=True)
class Turner:
    """RoPE as one complex product. For that, the loss keeps each pair's channels side by side.

    `x @ pairing` puts a head's channels in that order.
    """

    frequencies: Tensor
    pairing: Tensor

    @staticmethod
    def of(rope: Rope, device: torch.device) -> "Turner":
        pairing = torch.eye(rope.pairs.numel())[:, rope.pairs.T.flatten()]
        return Turner(rope.frequencies.float().to(device), pairing.to(device))

    def waves(self, positions: Tensor) -> Tensor:
        """[tokens, pairs]: each pair's factor."""
        angles = positions[:, None] * self.frequencies
        return torch.complex(angles.cos(), angles.sin())

    def unturned(self, row: Cached) -> Cached:
        """In the loss's order, and as it was before RoPE."""
        waves = self.waves(-torch.arange(len(row.k), device=row.k.device))
        q, k = (multiply_adjacent(_by_head(x) @ self.pairing, waves) for x in (row.q, row.k))
        return Cached(*(x.to(row.k.dtype).transpose(0, 1) for x in (q, k, _by_head(row.v))))

    def paired(self, change: Change) -> Change:
        q, k = (self.pairing.T @ matrices @ self.pairing for matrices in (change.q, change.k))
        return Change(q, k, None if change.k_mean is None else change.k_mean @ self.pairing)


@dataclass(frozen=True)
class StoredNoise:
    """What rounding the edited weights adds to Q and K.

    A channel's variance follows the length of its row of weights. `q` and `k`, [heads, d, d], hold
    the products of a head's rows, from which a matrix's new lengths follow.
    """

    q: Tensor
    k: Tensor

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
            rows = site.read(bench.parameter(site.parameter, edit)) @ turner.pairing
            products.append(torch.einsum("i,ihd,ihe->hde", inputs, rows, rows))
        return StoredNoise(*products)

    def variances(self, change: Change) -> tuple[Tensor, Tensor]:
        """Q's and K's, [heads, d], after RoPE has shared them within each pair."""
        pairs = (self.q, change.q), (self.k, change.k)
        q, k = (self._variance(products, matrices) for products, matrices in pairs)
        return q, k

    def _variance(self, products: Tensor, matrices: Tensor) -> Tensor:
        matrices = matrices.repeat_interleave(len(products) // len(matrices), 0)
        variance = (matrices * (products @ matrices)).sum(1)
        return variance.view(len(variance), -1, 2).mean(2).repeat_interleave(2, 1)


@dataclass(frozen=True)
class Loss:
    bench: Bench
    turner: Turner
    variant: Variant
    stored: StoredNoise | None

    def of(self, change: Change, draw: Draw) -> Tensor:
        q, k, v = map(_by_head, (draw.q, draw.k, draw.v))
        waves, copies = self.turner.waves(draw.positions), draw.copies_by_query()

        def turned(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
            return multiply_adjacent(q, waves[draw.at]), multiply_adjacent(k, waves)

        def weigh(q: Tensor, k: Tensor) -> Tensor:
            by_token = q.transpose(0, 1), k.transpose(0, 1)
            return attention_weights(*by_token, draw.at, self.variant, copies=copies)

        weights = weigh(*turned(q, k))
        truth, by_score = weights @ v, self._by_score(weights, v, draw)

        change = self.turner.paired(change)
        k = k if change.k_mean is None else k - change.k_mean[:, None]
        q, k = turned(_mapped(q, change.q), _mapped(k, change.k))
        changed = self.bench.projected(ungroup(weigh(q, k) @ v - truth, len(q))).square().sum()
        return _CHANGE_WEIGHT * changed + self._noise(change, q, k, by_score)

    def _noise(self, change: Change, q: Tensor, k: Tensor, by_score: Tensor) -> Tensor:
        rounding, grouped = self.bench.rounding, (len(k), -1, k.shape[2])
        of_q, of_k = FP8_NOISE * rounding.rounds_q * q.square(), self._variance(k)
        if self.stored:
            of_q_weights, of_k_weights = self.stored.variances(change)
            of_q, of_k = of_q + of_q_weights[:, None], of_k + of_k_weights[:, None]
        # Each key's rounding is its own, and a query's is the same against all keys.
        noise = q.square().view(grouped) * (by_score.square() @ of_k)
        if rounding.rounds_q or self.stored:
            noise = noise + of_q.view(grouped) * (by_score @ k).square()
        return noise.sum()

    def _variance(self, k: Tensor) -> Tensor:
        """Where channels share a scale, they must be in the cache's own order."""
        rounding, pairing = self.bench.rounding, self.turner.pairing
        if rounding.has_fixed_grid:
            return rounding.variance(k)
        return rounding.variance(k @ pairing.T) @ pairing

    def _by_score(self, weights: Tensor, v: Tensor, draw: Draw) -> Tensor:
        weight = self.bench.weight
        directions = draw.readings if weight is None else draw.readings @ weight
        directions = group(directions.view(*draw.q.shape[:2], -1), len(v))
        by_score = gradient_by_score(weights, v, directions, self.variant)
        by_score[..., 0] *= self.bench.rounding.left_of_sink
        return by_score


def _by_head(x: Tensor) -> Tensor:
    """From [tokens, heads, d]. With one layout throughout, no product needs a copy."""
    return x.transpose(0, 1).float().contiguous()


def _mapped(x: Tensor, matrices: Tensor) -> Tensor:
    """[heads, tokens, d] times one matrix for each head, or for each group of heads."""
    return (x.view(len(matrices), -1, x.shape[2]) @ matrices).view_as(x)
