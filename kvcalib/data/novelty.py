"""How much of a text is new. A model copies repeated text with ease, so that proves little."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_CONTEXT = 7


def distinct_tokens(rows: Sequence[NDArray[np.int32]]) -> int:
    """A token counts unless it has come before, after the same seven tokens."""
    return len(set().union(*map(tokens_in_context, rows)))


def tokens_in_context(row: NDArray[np.int32]) -> set[bytes]:
    padded = np.pad(row, (_CONTEXT, 0), constant_values=-1)
    return {run.tobytes() for run in sliding_window_view(padded, _CONTEXT + 1)}


def row_hash(row: NDArray[np.int32]) -> str:
    """Records hold these. They are short, to keep a record small."""
    return hashlib.sha256(row.astype("<i4").tobytes()).hexdigest()[:8]
