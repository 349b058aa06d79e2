"""What each step of a fit looks at: a row, some of its tokens as queries, and made-up positions.

The positions jump ahead, so that the matrices hold over the whole context.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcalib.data.positions import stands_for, with_jumps
from kvcalib.runtime.attention import Cached

from .bench import Bench

_SHARE_WITH_JUMPS = 0.7
_MOST_COPIES = 16
_SINK_TOKENS = 4  # a row has only one start, however long it is
_FEWEST_QUERIES = 16


class Draw(NamedTuple):
    """Q and K are before RoPE. Only the tokens `at` have a `q`, and one of the `readings`.

    A key from before a jump counts as several `copies`. Otherwise a query would meet far fewer
    distant keys than in a long row, and the fit would neglect them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    copies: Tensor
    at: Tensor
    readings: Tensor  # random directions in the layer's output

    def copies_by_query(self) -> Tensor:
        """[queries, keys]."""
        shifts = self.positions - torch.arange(len(self.k), device=self.k.device)
        return self.copies.where(shifts < shifts[self.at, None], 1)


def draws(
    bench: Bench, rows: Sequence[Cached], context: int, count: int, scores: int
) -> Iterator[Draw]:
    """Each has about so many attention `scores`, and a power of two of keys, for few shapes."""
    (_, heads, _), device = rows[0].q.shape, rows[0].q.device
    width = heads * rows[0].v.shape[2] if bench.weight is None else len(bench.weight)
    random, noise = np.random.default_rng(bench.seed), torch.Generator(device)
    noise.manual_seed(bench.seed)
    shares = np.sqrt([len(row.k) for row in rows])  # a long row has more to teach, and costs more
    for index in random.choice(len(rows), count, p=shares / shares.sum()):
        row = rows[index]
        keys = 2 ** round(math.log2(len(row.k)))
        length, queries = min(len(row.k), keys), max(_FEWEST_QUERIES, scores // (keys * heads))
        reach = context if random.random() < _SHARE_WITH_JUMPS else length
        positions = with_jumps(length, reach, random)
        copies = stands_for(positions).clip(max=_MOST_COPIES).astype(np.float32)
        copies[:_SINK_TOKENS] = 1
        at = torch.from_numpy(np.resize(random.permutation(length), min(keys, queries)))
        at = at.to(device, non_blocking=True)
        k, v = (_resized(x, keys) for x in (row.k, row.v))
        places, counts = (_resized(torch.from_numpy(x), keys) for x in (positions, copies))
        readings = torch.randn(len(at), width, generator=noise, device=device)
        yield Draw(row.q[at], k, v, places, counts, at, readings)


def _resized(x: Tensor, tokens: int) -> Tensor:
    """No query sees the padding, which comes after them all."""
    return x[:tokens] if len(x) >= tokens else pad(x, (0, 0) * (x.ndim - 1) + (0, tokens - len(x)))
