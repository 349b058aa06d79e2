"""Which rows, positions and queries the search looks at."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcalib.data.rows import Row
from kvcalib.options import DEFAULT_LENGTH
from kvcalib.runtime.attention import Attention, output_weight

from .sensitivity import Sensitivity

SAMPLE_TOKENS = 32_768
SAMPLE_ROWS = 32
STRETCHED_SHARE = 1 / 3  # of the sampled rows, which run a second time at far positions
QUERIES_PER_ROW = 128
_STRETCH_PIECES = 4
_MOST_QUERY_HEADS = 32  # a model with more gets fewer queries, for the same memory


def count_sample_rows(rows: Sequence[Row], tokens: int = SAMPLE_TOKENS) -> int:
    """The rows come shuffled, so the first few serve."""
    before = np.cumsum([0, *map(len, rows[: SAMPLE_ROWS - 1])])[: len(rows)]
    return int((before < tokens).sum())


def stretched(rows: Sequence[Row], context: int | None, seed: int) -> tuple[list[Row], list[Row]]:
    """Some of the rows, with positions that jump ahead between pieces to span the whole context.

    RoPE's slow channels hardly turn within one row. At the positions where users serve they do,
    and then round differently.
    """
    random = np.random.default_rng(seed)
    chosen = random.permutation(len(rows))[: round(len(rows) * STRETCHED_SHARE)]
    kept = [rows[index] for index in chosen if context and 2 * len(rows[index]) <= context]
    positions = []
    for row in kept:
        jumps = np.sort(random.integers(0, (context or 0) - len(row), _STRETCH_PIECES))
        jumps[0] = 0
        at = np.arange(len(row))
        positions.append((at + jumps[at * _STRETCH_PIECES // len(row)]).astype(np.int32))
    return kept, positions


def output_directions(module: Any, attention: Attention, queries: int, seed: int) -> Tensor:
    """[queries, heads, d]: random directions in the layer's output, pulled back through its
    output projection, so that each head and channel counts as much as it does there."""
    heads, width = attention.q.shape[2], attention.cached.v.shape[2]
    queries = queries * min(heads, _MOST_QUERY_HEADS) // heads
    random = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        """On the host, so that all devices get the same. Pinned, it does not wait for the GPU."""
        drawn = torch.randn(shape, generator=random, pin_memory=attention.q.is_cuda)
        return drawn.to(attention.q.device, non_blocking=True)

    if (weight := output_weight(module)) is None or attention.latent:
        return draw(queries, heads, width)
    return (draw(queries, len(weight)) @ weight.float()).view(queries, heads, width)


def sensitivities(attention: Attention, directions: Tensor) -> list[Sensitivity]:
    """One for each row of the batch, on queries spread along it."""
    samples = []
    for row, variant in zip(attention.rows, attention.variants, strict=True):
        length = min(len(row.q), SAMPLE_TOKENS)
        count = min(length, len(directions))
        # Evenly spaced over a long row, they would neglect its start, which every request has.
        power = 2 if length > DEFAULT_LENGTH else 1
        steps = torch.arange(1, count + 1, device=row.q.device)
        at = (steps**power * length // count**power - 1).clamp(min=0)
        q, k, v = row.q[at], row.k[:length], row.v[:length]
        samples.append(Sensitivity.of(q, k, v, at, directions[:count], variant))
    return samples
