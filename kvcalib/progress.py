"""How a running job reports to its caller. The library itself never prints."""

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
