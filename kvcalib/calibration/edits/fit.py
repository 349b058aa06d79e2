"""Learn each head's matrix against the layer's own attention output.

RoPE's slow pairs turn nearly alike, so a large channel can be spread over several of them, for a
small change in the scores and far less rounding noise. The loss is the sum of the two:

    change   the exact squared error of the output, with nothing rounded
    noise    the expected squared error that rounding adds, to first order

Taking the noise's expectation, and not a draw of it, gives a far steadier gradient. Each step also
makes up new positions for its row, so that the matrices hold over the whole context.

Shapes: h KV heads, n sampled queries times the heads of a group, t keys, d channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import attention_weights, group, ungroup
from kvcalib.cache_format import E4M3
from kvcalib.calibration.sampling import rows_of
from kvcalib.data.positions import stands_for, with_jumps
from kvcalib.data.rows import Row
from kvcalib.runtime.attention import Attention, Cached

from .bench import Bench
from .forms import Form, form_for
from .maps import HeadMap
from .rope import Rope
from .sites import Target

# The variance of rounding's relative error, for values spread evenly over their octave's logarithm.
_NOISE = 0.541 * 4.0**-E4M3.mantissa_bits / 12
_LEARNING_RATE = 0.02
_WARM_UP_STEPS = 20
_SHARE_WITH_JUMPS = 0.7
_MOST_COPIES = 16
_SINK_TOKENS = 4  # a row has only one start, however long it is


@dataclass(frozen=True)
class Effort:
    """A step samples as many queries as give it `scores` attention scores."""

    steps: int
    scores: int


EFFORT = {"cuda": Effort(240, 1 << 24), "cpu": Effort(120, 1 << 20)}


def fit(
    bench: Bench, target: Target, rope: Rope, seen: Sequence[Attention], context: int
) -> list[list[HeadMap]]:
    """The fit, and then one of half its strength. `seen` holds rows at their natural positions."""
    device, random = seen[0].q.device, np.random.default_rng(bench.seed)
    effort, turner = EFFORT[device.type], _Turner.of(rope, device)
    rows = [turner.unturned(row) for attention in seen for row in rows_of(attention)]
    lengths = np.array([len(row.k) for row in rows])
    form = form_for(target, rope, context, bench.layer.attention_module, *_sizes(rows))
    loss = _Loss(bench, turner, seen[0].variant, torch.Generator(device).manual_seed(bench.seed))

    optimiser = torch.optim.Adam(form.learned, betas=(0.9, 0.98), fused=True)
    for step, index in enumerate(random.choice(len(rows), effort.steps, p=lengths / lengths.sum())):
        row, length = rows[index], int(lengths[index])
        reach = context if random.random() < _SHARE_WITH_JUMPS else length
        queries = min(length, max(16, effort.scores // (length * row.q.shape[1])))
        draw = _Draw.of(with_jumps(length, reach, random), queries, random, device)
        with torch.enable_grad():
            loss.of(form, row, draw).backward()
        rate = _LEARNING_RATE * min(1, (step + 1) / _WARM_UP_STEPS) * (1 - step / effort.steps)
        _descend(optimiser, form, rate)
    whole = form.maps()
    for tensor in form.learned:
        tensor.data /= 2
    return [whole, form.maps()]


def _descend(optimiser: torch.optim.Adam, form: Form, rate: float) -> None:
    """A few queries have most of the error, so each head's gradient counts by direction alone."""
    for tensor in form.learned:
        assert tensor.grad is not None
        by_head = tensor.grad.nan_to_num(0, 0, 0).flatten(1)
        tensor.grad = torch.nn.functional.normalize(by_head, eps=1e-30).view_as(tensor)
    optimiser.param_groups[0]["lr"] = rate
    optimiser.step()
    optimiser.zero_grad()


def _sizes(rows: Sequence[Cached]) -> tuple[Tensor, Tensor]:
    """The mean square of each channel of Q and of K, [kv_heads, head_dim]."""
    tokens = sum(len(row.k) for row in rows)
    q, k = (torch.stack([getattr(r, x).float().square().sum(0) for r in rows]).sum(0) for x in "qk")
    return q.unflatten(0, (len(k), -1)).mean(1) / tokens, k / tokens


@dataclass(frozen=True)
class _Turner:
    """RoPE on [tokens, heads, d], in a few operations: `x * cos + (x @ quarter_turn) * sin`."""

    frequencies: Tensor
    quarter_turn: Tensor

    @staticmethod
    def of(rope: Rope, device: torch.device) -> "_Turner":
        (real, imaginary), quarter_turn = rope.pairs, torch.zeros(2 * [rope.pairs.numel()])
        quarter_turn[real, imaginary], quarter_turn[imaginary, real] = 1, -1
        return _Turner(rope.by_channel.float().to(device), quarter_turn.to(device))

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
class _Draw:
    """One step's positions for a row, and the tokens that are its `queries`.

    A key from before a jump counts as several, `copies` [queries, keys]. Otherwise a query would
    meet far fewer distant keys than in a long row, and the fit would neglect them.
    """

    positions: Tensor
    queries: Tensor
    copies: Tensor

    @staticmethod
    def of(places: Row, count: int, random: np.random.Generator, device: torch.device) -> "_Draw":
        by_key = stands_for(places).clip(max=_MOST_COPIES).astype(np.float32)
        by_key[:_SINK_TOKENS] = 1
        arrays = places, random.choice(len(places), count, replace=False), by_key
        positions, queries, copies = (
            torch.from_numpy(x).to(device, non_blocking=True) for x in arrays
        )
        shifts = positions - torch.arange(len(places), device=device)
        return _Draw(positions, queries, copies.where(shifts < shifts[queries, None], 1))

    def weights(self, q: Tensor, k: Tensor, variant: Variant) -> Tensor:
        """[h, n, t]."""
        plain = attention_weights(q, k, self.queries, variant)
        counted = (plain.view(-1, *self.copies.shape) * self.copies).view_as(plain)
        # Not to a sum of one: a learned sink keeps its share.
        return counted / (1 + (counted.sum(-1, keepdim=True) - plain.sum(-1, keepdim=True)))


@dataclass(frozen=True)
class _Loss:
    bench: Bench
    turner: _Turner
    variant: Variant
    random: torch.Generator

    def of(self, form: Form, row: Cached, draw: _Draw) -> Tensor:
        """`row` is before RoPE."""
        q, k, v = row.q[draw.queries].float(), row.k.float(), row.v.float().transpose(0, 1)
        at_keys = self.turner.waves(draw.positions)
        at_queries, turn = at_keys[:, draw.queries], self.turner.turn

        weights = draw.weights(turn(q, at_queries), turn(k, at_keys), self.variant)
        truth = weights @ v
        by_score = self._by_score(weights, v, truth, q.shape[1])

        q_matrices, k_matrices = form.matrices()
        q, k = turn(_mapped(q, q_matrices), at_queries), turn(_mapped(k, k_matrices), at_keys)
        change = draw.weights(q, k, self.variant) @ v - truth
        changed = self.bench.projected(ungroup(change, q.shape[1])).square().sum()

        # A query's rounding is the same against all keys, and each key's is its own.
        q, k = group(q, k.shape[1]), k.transpose(0, 1)
        noise = q.square() * ((by_score @ k).square() + by_score.square() @ k.square())
        return changed + _NOISE * noise.sum()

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
