"""Rows that quote themselves, so that a model has to recall what it read far back."""

import numpy as np

from .rows import Row

_EVERY, _TOKENS = 96, 24


def with_quotes(row: Row, random: np.random.Generator) -> Row:
    """Short passages are replaced with earlier ones, more often from near the row's start."""
    quoting = row.copy()
    for at in range(_EVERY, len(row) - _TOKENS + 1, _EVERY):
        start = 1 + int((at - _TOKENS) * random.random() ** 2)
        quoting[at : at + _TOKENS] = quoting[start : start + _TOKENS]
    return quoting
