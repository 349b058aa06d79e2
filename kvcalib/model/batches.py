"""Rows of token ids, grouped so that little of a batch is padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Row

_SHORTEST_SHARE = 0.8


@dataclass(frozen=True)
class Batch:
    """`ids` is [rows, tokens], padded on the right with each row's last token.

    `rows` gives each row's index in the sequence that was batched.
    """

    ids: Tensor
    lengths: tuple[int, ...]
    rows: tuple[int, ...]


def make_batches(rows: Sequence[Row], batch_tokens: int) -> list[Batch]:
    """The longest come first, so that a shortage of memory shows at once."""
    groups: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        width = len(rows[groups[-1][0]]) if groups else 0
        similar = width and len(rows[index]) >= _SHORTEST_SHARE * width
        if similar and (len(groups[-1]) + 1) * width <= batch_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
    return [_pad([rows[index] for index in group], group) for group in groups]


def _pad(rows: list[Row], indices: list[int]) -> Batch:
    ids = np.stack([np.pad(row, (0, len(rows[0]) - len(row)), mode="edge") for row in rows])
    return Batch(torch.from_numpy(ids).long(), tuple(map(len, rows)), tuple(indices))
