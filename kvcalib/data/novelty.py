"""How much of a text is new. A model copies repeated text with ease, so that proves little."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_CONTEXT = 7
_PHRASE = 31


def distinct_tokens(rows: Sequence[NDArray[np.int32]]) -> int:
    """A token counts unless it has come before, after the same seven tokens."""
    return len(set().union(*map(tokens_in_context, rows)))


def tokens_in_context(row: NDArray[np.int32]) -> set[bytes]:
    return set(_runs(row, _CONTEXT))


def without_repeats(rows: Sequence[NDArray[np.int32]]) -> list[NDArray[np.int32]]:
    """Less the passages that came before. Each keeps its first words, as any stock phrase does."""
    first: dict[bytes, tuple[int, int]] = {}
    return [
        row[
            [
                first.setdefault(run, (n, at)) == (n, at)
                for at, run in enumerate(_runs(row, _PHRASE))
            ]
        ]
        for n, row in enumerate(rows)
    ]


def repeated_starts(rows: Sequence[NDArray[np.int32]]) -> list[int]:
    """How many of each row's first tokens another row has too. One of those rows keeps them."""
    order, counts = sorted(range(len(rows)), key=lambda n: rows[n].tobytes()), [0] * len(rows)
    for before, own in pairwise(order):
        both = min(len(rows[before]), len(rows[own]))
        counts[own] = int(np.cumprod(rows[before][:both] == rows[own][:both]).sum())
    return counts


def _runs(row: NDArray[np.int32], before: int) -> list[bytes]:
    padded = np.pad(row, (before, 0), constant_values=-1)
    return [run.tobytes() for run in sliding_window_view(padded, before + 1)]


def row_hash(row: NDArray[np.int32]) -> str:
    """Records of release 0.1.0 hold these. No new one may: they confirm a guessed row."""
    return hashlib.sha256(row.astype("<i4").tobytes()).hexdigest()[:8]
