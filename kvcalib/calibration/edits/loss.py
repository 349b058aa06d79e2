"""What a fit minimises: the squared error of the layer's own attention output, in two parts.

    change   exact, with nothing rounded
    noise    what rounding is expected to add, in the cache and in the stored weights

The noise is to first order. Taking its expectation, and not a draw of it, gives a far steadier
gradient.

Shapes: h KV heads, n sampled queries times the heads of a group, t keys, d channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import attention_weights, group, ungroup
from kvcalib.data.positions import stands_for
from kvcalib.data.rows import Row
from kvcalib.runtime.attention import Cached
from kvcalib.runtime.batches import Batch

from .bench import Bench
from .forms import Change
from .maps import LayerEdit
from .rounding import FP8_NOISE
from .sites import Target
from .store import input_moments

# A change of the scores costs more on other text than on the rows that it was learned from.
_CHANGE_WEIGHT = 1.5
_LEFT_BY_FEEDBACK = 1 / 3  # of the noise of rounding weights plainly
_MOST_COPIES = 16
_SINK_TOKENS = 4  # a row has only one start, however long it is


@dataclass(frozen=True)
class Turner:
    """RoPE on [tokens, heads, d], in a few operations: `x * cos + (x @ quarter_turn) * sin`."""

    frequencies: Tensor
    quarter_turn: Tensor

    def waves(self, positions: Tensor) -> Tensor:
        """The cosines and the sines, [2, tokens, 1, d]."""
        angles = positions[:, None, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()])

    def turn(self, x: Tensor, waves: Tensor) -> Tensor:
        return torch.addcmul(x * waves[0], x @ self.quarter_turn, waves[1])

    def unturned(self, row: Cached) -> Cached:
        waves = self.waves(-torch.arange(len(row.k), device=row.k.device))
        q, k = (self.turn(x.float(), waves).to(x.dtype) for x in (row.q, row.k))
        return Cached(q, k, row.v)


@dataclass(frozen=True)
class Draw:
    """One step's positions for a row, and the tokens that are its `queries`.

    A key from before a jump counts as several, `copies` [queries, keys]. Otherwise a query would
    meet far fewer distant keys than in a long row, and the fit would neglect them.
    """

    positions: Tensor
    queries: Tensor
    copies: Tensor

    @staticmethod
    def of(places: Row, count: int, random: np.random.Generator, device: torch.device) -> "Draw":
        by_key = stands_for(places).clip(max=_MOST_COPIES).astype(np.float32)
        by_key[:_SINK_TOKENS] = 1
        arrays = places, random.choice(len(places), count, replace=False), by_key
        positions, queries, copies = (
            torch.from_numpy(x).to(device, non_blocking=True) for x in arrays
        )
        shifts = positions - torch.arange(len(places), device=device)
        return Draw(positions, queries, copies.where(shifts < shifts[queries, None], 1))

    def weights(self, q: Tensor, k: Tensor, variant: Variant) -> Tensor:
        """[h, n, t]."""
        return attention_weights(q, k, self.queries, variant, copies=self.copies)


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
    random: torch.Generator

    def of(self, change: Change, row: Cached, draw: Draw) -> Tensor:
        """`row` is before RoPE."""
        q, k, v = row.q[draw.queries].float(), row.k.float(), row.v.float().transpose(0, 1)
        at_keys = self.turner.waves(draw.positions)
        at_queries, turn = at_keys[:, draw.queries], self.turner.turn

        weights = draw.weights(turn(q, at_queries), turn(k, at_keys), self.variant)
        truth = weights @ v
        by_score = self._by_score(weights, v, truth, q.shape[1])

        k = k if change.k_mean is None else k - change.k_mean
        q, k = turn(_mapped(q, change.q), at_queries), turn(_mapped(k, change.k), at_keys)
        moved = ungroup(draw.weights(q, k, self.variant) @ v - truth, q.shape[1])
        changed = self.bench.projected(moved).square().sum()
        return _CHANGE_WEIGHT * changed + self._noise(change, q, k, by_score)

    def _noise(self, change: Change, q: Tensor, k: Tensor, by_score: Tensor) -> Tensor:
        rounding, heads = self.bench.rounding, k.shape[1]
        of_q, of_k = FP8_NOISE * rounding.rounds_q * q.square(), rounding.variance(k)
        if self.stored:
            of_q_weights, of_k_weights = self.stored.variances(change)
            of_q, of_k = of_q + of_q_weights, of_k + of_k_weights
        # A query's rounding is the same against all keys, and each key's is its own.
        from_q = group(of_q, heads) * (by_score @ k.transpose(0, 1)).square()
        from_k = group(q, heads).square() * (by_score.square() @ of_k.transpose(0, 1))
        return (from_q + from_k).sum()

    def _by_score(self, weights: Tensor, v: Tensor, attended: Tensor, heads: int) -> Tensor:
        """[h, n, t]: the gradient in each score of the output, read along a random direction."""
        weight, width = self.bench.weight, heads * v.shape[2]
        shape = (weights.shape[1] * len(v) // heads, width if weight is None else len(weight))
        readings = torch.randn(shape, generator=self.random, device=v.device)
        directions = readings if weight is None else readings @ weight
        directions = group(directions.view(len(readings), heads, -1), len(v))
        directions *= self.variant.softmax_scale
        centre = (directions * attended).sum(-1, keepdim=True)
        by_score = torch.baddbmm(-centre, directions, v.mT).mul_(weights)
        # Their squares would be denormal, which slows a CPU's products many times over.
        return torch.nn.functional.hardshrink(by_score, 1e-15)


def _mapped(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, d] times one matrix for each head, or for each group of heads."""
    grouped = x.unflatten(1, (len(matrices), -1))
    return torch.einsum("thgd,hde->thge", grouped, matrices).flatten(1, 2)
