"""RoPE as complex numbers: each pair of channels is one, and a position turns it.

`pairs` is [2, head_dim / 2]: the channels of the real parts, and those of the imaginary ones.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvcalib.data.rows import Row
from kvcalib.runtime.attention import Attention

_STILL = 1e-3  # radians over the whole context


def as_complex(x: Tensor, pairs: Tensor) -> Tensor:
    return torch.complex(x[..., pairs[0]], x[..., pairs[1]])


def multiply_pairs(x: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Multiply each pair of channels by a complex factor, which broadcasts over [..., pairs]."""
    first, second = pairs.to(x.device)
    a, b, cos, sin = x[..., first], x[..., second], factors.real, factors.imag
    halves = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return halves[..., torch.cat([first, second]).argsort()]


def multiply_adjacent(x: Tensor, factors: Tensor) -> Tensor:
    """As `multiply_pairs`, but in one pass: each pair's channels lie side by side."""
    numbers = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * factors).flatten(-2)


def probe_positions(context: int) -> Row:
    """0, each power of two, and the last position."""
    doublings = (1 << n for n in range(context.bit_length()))
    return np.array(sorted({0, context - 1, *(p for p in doublings if p < context)}), np.int32)


@dataclass(frozen=True)
class Rope:
    """How one layer turns its pairs. `frequencies` is in radians a position, or exactly 0."""

    pairs: Tensor
    frequencies: Tensor

    @staticmethod
    def measured(attention: Attention, positions: Tensor, pairs: Tensor) -> "Rope":
        """From the layer's own Q and K for one hidden state, placed at `probe_positions`."""
        heads = torch.cat([attention.q[0], attention.k[0]], 1).double().cpu()
        numbers = as_complex(heads, pairs)
        angles = (numbers * numbers[0].conj()).sum(1).angle()
        frequencies = torch.zeros_like(angles[0])
        # An angle hides whole turns. The position before, half as far, says how many there were.
        for position, angle in zip(positions[1:].tolist(), angles[1:], strict=True):
            missed = (angle - frequencies * position + math.pi) % math.tau - math.pi
            frequencies += missed / position
        return Rope(pairs, frequencies.where(angles.abs().amax(0) > _STILL, 0))

    @cached_property
    def by_channel(self) -> Tensor:
        """Each channel's frequency."""
        frequencies = self.frequencies.new_empty(self.pairs.numel())
        frequencies[self.pairs] = self.frequencies
        return frequencies

    @cached_property
    def quarter_turn(self) -> Tensor:
        """The matrix that multiplies every pair by i."""
        (real, imaginary), matrix = self.pairs, torch.zeros(2 * [self.pairs.numel()])
        matrix[real, imaginary], matrix[imaginary, real] = 1, -1
        return matrix
