"""Positions that jump ahead, so that a short row meets the distances of a long one."""

from itertools import pairwise

import numpy as np

from .rows import Row

_JUMPS = 3


def with_jumps(length: int, context: int, random: np.random.Generator) -> Row:
    """Jumps at random places. One row in five ends at the context's last position."""
    room = max(context - length, 0) * min(1, random.uniform(0, 1.25))
    shifts = np.append(np.sort(random.uniform(0, room, _JUMPS - 1)), room).astype(np.int32)
    cuts = np.sort(random.integers(1, max(length, 2), _JUMPS))
    at = np.arange(length, dtype=np.int32)
    return at + np.append(np.int32(0), shifts)[np.searchsorted(cuts, at, side="right")]


def to_the_end(length: int, context: int) -> Row:
    """The row's start stays. Its other pieces end where the context does, and at each halving."""
    ends = [context >> n for n in reversed(range(context.bit_length())) if context >> n > length]
    edges = np.linspace(0, length, len(ends) + 2).astype(int)
    at = np.arange(length, dtype=np.int32)
    for end, (start, stop) in zip(ends, pairwise(edges[1:]), strict=True):
        at[start:stop] += end - stop
    return at
