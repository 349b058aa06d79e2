"""Long answers, for faults that start only after hundreds of tokens, or in one row of a batch.

They are sampled, since greedy text soon loops and hides a fault.
"""

from dataclasses import dataclass

import numpy as np

from kvcalib.data.rows import Row, Rows

KIND = "long generations"
SEQUENCES, NEW_TOKENS = 4, 1024
_SHORTEST_PROMPT, _LONGEST_PROMPT = 16, 256


@dataclass(frozen=True)
class Generations:
    prompts: list[Row]
    seeds: list[int]
    new_tokens: int


def plan_generations(text: Rows, seed: int) -> Generations:
    """Prompts of unlike lengths. With its answer, none is longer than the longest row."""
    size = int(np.clip(text.longest - NEW_TOKENS, _SHORTEST_PROMPT, _LONGEST_PROMPT))
    size = max(1, min(size, text.longest // 4))
    random = np.random.default_rng(abs(seed))
    rows = np.resize(random.permutation(len(text.rows)), SEQUENCES)
    prompts = [text.rows[row][: size - size * n // (2 * SEQUENCES)] for n, row in enumerate(rows)]
    seeds = random.integers(1 << 31, size=SEQUENCES).tolist()
    return Generations(prompts, seeds, max(1, min(NEW_TOKENS, text.longest - size)))
