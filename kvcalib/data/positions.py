"""Long distances from short rows: by joining them, by jumps in position, and by quotes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .rows import Row

_JUMPS = 3
_JOINED_LENGTH = 8192
_QUOTE_EVERY, _QUOTED = 96, 24


@dataclass(frozen=True)
class Packed:
    """A row of several texts. `spans` cover it in order: each is a start, an end and a kind."""

    ids: Row
    spans: tuple[tuple[int, int, str], ...]


def packed(texts: Iterable[tuple[str, Row]], length: int) -> Iterator[Packed]:
    """Texts, each with its kind, end to end in rows of `length`. The last row may be shorter.

    The text that ends a row is cut there, so that each row opens as a text does, with any BOS.
    """
    remaining = iter(texts)
    while True:
        pieces, spans, end = [], [], 0
        for kind, ids in remaining:
            pieces.append(ids[: length - end])
            spans.append((end, end := end + len(pieces[-1]), kind))
            if end == length:
                break
        if not pieces:
            return
        yield Packed(np.concatenate(pieces), tuple(spans))


def joined(rows: Sequence[Row], context: int) -> list[Row]:
    """Jumps give a short row long distances, but not a long row's many keys.

    The rest is dropped, unless there is too little for one whole row.
    """
    ids = np.concatenate(rows)
    length = min(context, _JOINED_LENGTH, len(ids))
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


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


def stands_for(positions: Row) -> NDArray[np.float64]:
    """For each token, how many there would be if its piece went on through the jump after it."""
    shifts, pieces, sizes = np.unique(
        positions - np.arange(len(positions)), return_inverse=True, return_counts=True
    )
    counts: NDArray[np.float64] = 1 + np.diff(shifts, append=shifts[-1]) / sizes
    return counts[pieces]


def with_quotes(row: Row, random: np.random.Generator) -> Row:
    """Short passages are replaced with earlier ones, more often from near the row's start."""
    quoting = row.copy()
    for at in range(_QUOTE_EVERY, len(row) - _QUOTED + 1, _QUOTE_EVERY):
        start = 1 + int((at - _QUOTED) * random.random() ** 2)
        quoting[at : at + _QUOTED] = quoting[start : start + _QUOTED]
    return quoting
