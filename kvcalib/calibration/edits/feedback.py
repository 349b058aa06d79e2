"""Round a weight so that its output changes least, as GPTQ does.

A layer's inputs are far from independent. So the columns are rounded in turn, and each makes up for
the errors of those before it, as far as its input can stand in for theirs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# Columns of one block do not make up for one another. Blocks start as single columns, where the
# inputs are largest, and grow: an 8B takes about 200 steps, and not 4,096.
_GROWTH = 1 / 16
_WIDEST_BLOCK = 1 / 128  # of all columns
_DAMPING = 0.01
_DAMPING_PER_COLUMN_PER_TOKEN = 0.5  # few tokens show likenesses that other text does not have


@dataclass
class Moments:
    """The sum of x.T @ x over a Linear's inputs, [in, in]."""

    total: Tensor
    tokens: int = 0

    def add(self, x: Tensor) -> None:
        x = x.float()
        self.total.addmm_(x.T, x)
        self.tokens += len(x)

    @property
    def mean_squares(self) -> Tensor:
        return self.total.diagonal() / self.tokens


def round_with_feedback(
    weight: Tensor, scale: Tensor, nearest: Callable[[Tensor], Tensor], moments: Moments
) -> Tensor:
    """Values on `nearest`'s grid, which times `scale` stand for `weight`. All are [out, in]."""
    order = moments.total.diagonal().argsort(descending=True)
    root = _upper_root(moments, order)
    weight, scale = (x.T[order] for x in (weight, scale))  # so that a block lies in one piece
    values, errors = torch.empty_like(weight), torch.empty_like(weight)
    for block in _blocks(len(order)):
        before = slice(block.start)
        shares = torch.linalg.solve_triangular(
            root[block, block], root[before, block], upper=True, left=False
        )
        values[block] = nearest(weight[block].addmm(shares.T, errors[before]) / scale[block])
        errors[block] = weight[block] - values[block] * scale[block]
    return values[order.argsort()].T.contiguous()


def _upper_root(moments: Moments, order: Tensor) -> Tensor:
    """R, such that the output's squared error is that of `errors @ R`."""
    backwards = order.flip(0)
    total = moments.total[backwards][:, backwards].double()
    sizes = total.diagonal()
    damping = _DAMPING + _DAMPING_PER_COLUMN_PER_TOKEN * len(order) / moments.tokens
    sizes += damping * (sizes + 0.01 * sizes.median()) + 1e-20
    root: Tensor = torch.linalg.cholesky(total)
    return root.flip(0, 1).float()


def _blocks(columns: int) -> Iterator[slice]:
    start = 0
    while start < columns:
        width = max(1, int(min(start * _GROWTH, columns * _WIDEST_BLOCK)))
        yield slice(start, start + width)
        start += width
