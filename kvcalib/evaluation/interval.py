"""How much a mean over tokens could owe to the choice of rows."""

import math
from typing import Any

from numpy.typing import NDArray

# Student's t at 97.5%, by degrees of freedom. Beyond the table, a series in their reciprocal.
_T = (12.706, 4.303, 3.182, 2.776)


def confidence_interval(sums: NDArray[Any], tokens: NDArray[Any]) -> tuple[float, float] | None:
    """The 95% interval of sum(sums) / sum(tokens), with rows as the independent draws.

    Tokens within a row are far from independent, so one row gives no interval.
    """
    rows = len(sums)
    if rows < 2:
        return None
    mean, freedom = sums.sum() / tokens.sum(), rows - 1
    spread = math.sqrt(((sums - mean * tokens) ** 2).sum() * rows / freedom) / tokens.sum()
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.372 / freedom + 3.4 / freedom**2
    return float(mean - t * spread), float(mean + t * spread)
