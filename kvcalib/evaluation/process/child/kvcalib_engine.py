"""What the driver needs of an engine. Each kvcalib_NAME.py has a `start(job)` that returns one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

Row = list[int]
Steps = Any  # float32 [steps, listed, 2]: the likeliest ids in order, and their log-probabilities


class Engine(ABC):
    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its `ranks`, as `seen_in` reads them, and the `other_flags` that were left out.

        It may add `changed_flags`: those of the line whose values the run replaced.
        """

    @abstractmethod
    def read(self, row: Row) -> tuple[Steps, Any]:
        """The answer at each token of a prompt, and the log-probability of each but the first."""

    @abstractmethod
    def generate(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[tuple[Row, Steps]]:
        """Each prompt's new tokens, in one batch. No token ends an answer.

        Each has `max_tokens`, and is greedy unless it has a `temperature` and a `seed`. It may
        have a `logit_bias`. The steps are the model's own, before any of those.
        """

    @abstractmethod
    def score(self, rows: list[Row], starts: list[int]) -> Iterator[tuple[float, bool]]:
        """For each token from a row's start on: its log-probability, and that none is likelier."""

    @abstractmethod
    def complete(self, prompts: list[Row], each: list[dict[str, Any]]) -> list[Row]:
        """As for a client. Each has `max_tokens`, `stop`, and vLLM's other sampling options."""

    def with_adapters(self) -> list["Engine"]:
        """Itself under each of the job's `adapters`, or nothing if it cannot be asked so."""
        return []

    def speculated(self) -> tuple[int, int] | None:
        """How many tokens it has drafted so far, and how many accepted. None if it never does."""
        return None
