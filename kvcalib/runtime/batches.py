"""Rows of token ids, grouped so that little of a batch is padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcalib.data.rows import Row

_SHORTEST_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class Batch:
    """`ids` is [rows, tokens], padded on the right with each row's last token.

    `rows` gives each row's index in the sequence that was batched. With `positions`, the tokens
    stand there rather than at 0, 1, 2 and so on.
    """

    ids: Tensor
    lengths: tuple[int, ...]
    rows: tuple[int, ...]
    positions: Tensor | None


def make_batches(
    rows: Sequence[Row], batch_tokens: int, positions: Sequence[Row] | None = None
) -> list[Batch]:
    """The longest come first, so that a shortage of memory shows at once."""
    groups: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        width = len(rows[groups[-1][0]]) if groups else 0
        similar = width and len(rows[index]) >= _SHORTEST_SHARE * width
        if similar and (len(groups[-1]) + 1) * width <= batch_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
    return [
        Batch(
            ids=_pad([rows[index] for index in group]),
            lengths=tuple(len(rows[index]) for index in group),
            rows=tuple(group),
            positions=_pad([positions[index] for index in group]) if positions else None,
        )
        for group in groups
    ]


def _pad(rows: list[Row]) -> Tensor:
    padded = [np.pad(row, (0, len(rows[0]) - len(row)), mode="edge") for row in rows]
    return torch.from_numpy(np.stack(padded)).long()
