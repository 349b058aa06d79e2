"""How a running job reports to its caller. The library itself never prints."""

import os
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A sentence worth reading before the job ends, such as the time to expect."""

    text: str


@dataclass(frozen=True)
class Step:
    """`done` of the `total` units of work in a stage are finished."""

    stage: str
    done: int
    total: int


Progress = Callable[[Note | Step], None]


def silent(event: Note | Step) -> None:
    """The default progress callback."""


def launched_rank() -> int | None:
    """This process's rank, if it is one of several that torchrun started. Only rank 0 reports."""
    several = os.environ.get("WORLD_SIZE", "1") != "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return int(os.environ["RANK"]) if several else None
