"""How a running job reports to its caller. The library itself never prints."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic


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


class Forecast:
    """Passes a job's progress on, and notes how long each stage and the whole job will take.

    A stage is timed on its own layers, from the first on. One that is yet to start has only the
    time of its arithmetic, times how much longer than that the last such stage took.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress, self._start = progress, monotonic()
        self._arithmetic: dict[str, float] = {}
        self._slowdown, self._stage, self._job_minutes = 1.0, "", 0

    def __call__(self, event: Note | Step) -> None:
        self._progress(event)

    def expect(self, stage: str, arithmetic_seconds: float) -> None:
        self._arithmetic[stage] = arithmetic_seconds

    def timing(self, stage: str, steps_a_layer: int) -> Progress:
        """For one pass through the layers. Steps within a layer differ, so only layers count."""
        self._stage, arithmetic = stage, self._arithmetic.pop(stage, 0.0)
        start, pace, minutes = 0.0, 0.0, 1

        def report(event: Note | Step) -> None:
            nonlocal start, pace, minutes
            self._progress(event)
            # A reference's last steps come within the next stage, and are timed as part of it.
            if isinstance(event, Note) or stage != self._stage:
                return
            now = monotonic()
            if event.done == 0:
                start = now
            elif event.done % steps_a_layer == 0:
                pace = (now - start) / event.done
            if pace and event.done < event.total:
                end = now + pace * (event.total - event.done)
                self._slowdown = (end - start) / arithmetic if arithmetic else self._slowdown
                job = end - self._start + self._slowdown * sum(self._arithmetic.values())
                if _is_off(minutes, end - start) or _is_off(self._job_minutes, job):
                    minutes, self._job_minutes = _minutes(end - start), _minutes(job)
                    more = ", or more: later stages are not timed yet" * bool(self._arithmetic)
                    whole = f"The whole job: {_spelled(job)}{more}."
                    self._progress(Note(f"{stage}: {_spelled(end - start)}. {whole}"))

        return report


def _minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


def _is_off(minutes: int, seconds: float) -> bool:
    """A quarter more than was said, or less than half of it."""
    return seconds > 1.25 * 60 * minutes or 2 * _minutes(seconds) < minutes


def _spelled(seconds: float) -> str:
    return "under a minute" if seconds <= 60 else f"about {_minutes(seconds)} min"


def launched_rank() -> int | None:
    """This process's rank, if it is one of several that torchrun started. Only rank 0 reports."""
    several = os.environ.get("WORLD_SIZE", "1") != "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return int(os.environ["RANK"]) if several else None
