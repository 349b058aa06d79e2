"""What tasks ask of a model, in token ids, and what it replies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcalib.data.rows import Row
from kvcalib.engines.launch import LENGTH_FLAGS, TITLES
from kvcalib.errors import OptionError

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Forced:
    """Teacher forcing: each token from `start` on is scored, given the true ones before it."""

    ids: Row
    start: int


@dataclass(frozen=True)
class Prompt:
    """To be continued. `sampling` has arguments of vLLM's SamplingParams."""

    ids: Row
    most_tokens: int
    stop: tuple[str, ...]
    sampling: Mapping[str, float]


@dataclass(frozen=True)
class Replies:
    """For each Forced, its scored tokens' `logprobs`, and whether each was the `likeliest`.

    For each Prompt, the tokens that were `generated`.
    """

    logprobs: Sequence[NDArray[np.float64]]
    likeliest: Sequence[NDArray[np.bool_]]
    generated: Sequence[Row] = ()


@dataclass(frozen=True)
class Questions:
    forced: tuple[Forced, ...] = ()
    prompts: tuple[Prompt, ...] = ()

    def __add__(self, other: "Questions") -> "Questions":
        return Questions(self.forced + other.forced, self.prompts + other.prompts)

    def check_fit(self, engine: str, length: int) -> None:
        """An engine may settle on a shorter context than its launch line shows."""
        forced = (len(each.ids) + 1 for each in self.forced)
        longest = max([*forced, *(len(each.ids) + each.most_tokens for each in self.prompts)])
        if longest > length:
            raise OptionError(
                f"{TITLES[engine]} takes {length:,} tokens, and a question needs {longest:,}.",
                f"Add `-- {LENGTH_FLAGS[engine]} {length}`, and questions are cut to fit.",
            )

    def as_arrays(self) -> Arrays:
        """For child/kvcalib_tasks.py."""
        rows = [*(each.ids for each in self.forced), *(each.ids for each in self.prompts)]
        sampling = [
            {"max_tokens": each.most_tokens, "stop": each.stop, **each.sampling}
            for each in self.prompts
        ]
        return {
            "task_ids": np.concatenate(rows),
            "task_lengths": np.array([len(row) for row in rows]),
            "task_starts": np.array([each.start for each in self.forced], dtype=np.int64),
            "task_sampling": np.array(json.dumps(sampling)),
        }

    def replies_in(self, arrays: Arrays) -> Replies:
        """From what that script returns."""
        scored = [len(each.ids) - each.start for each in self.forced]
        return Replies(
            _split(arrays["task_logprobs"], scored),
            _split(arrays["task_likeliest"], scored),
            _split(arrays["task_generated"], arrays["task_generated_lengths"].tolist()),
        )


def _split(values: NDArray[Any], lengths: Sequence[int]) -> list[NDArray[Any]]:
    return np.split(values, np.cumsum(lengths, dtype=np.int64))[:-1]
