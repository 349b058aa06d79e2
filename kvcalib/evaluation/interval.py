"""How much a mean over tokens could owe to the choice of rows."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

RISK = 0.05  # that an interval misses the truth


def confidence_interval(sums: NDArray[Any], tokens: NDArray[Any]) -> tuple[float, float] | None:
    """The 95% interval of sum(sums) / sum(tokens), with rows as the independent draws.

    Tokens within a row are far from independent, so one row gives no interval.
    """
    rows = len(sums)
    if rows < 2:
        return None
    mean, freedom = sums.sum() / tokens.sum(), rows - 1
    spread = math.sqrt(((sums - mean * tokens) ** 2).sum() * rows / freedom) / tokens.sum()
    t = student_t(RISK, freedom)
    return float(mean - t * spread), float(mean + t * spread)


@cache
def student_t(risk: float, freedom: int) -> float:
    """The size that Student's t exceeds with this probability.

    Written as sqrt(freedom) * tan(angle), the angle has a density of cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(np.pi / 2, 0, 100_001)
    tail = np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(risk, tail / tail[-1], edges))
