"""How a running job reports to its caller. The library itself never prints."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from time import monotonic

_LAYERS_FOR_A_SAMPLE = 8  # so a rehearsal adds at most an eighth to a pass
_WORTH_SAYING = 20  # seconds
_WELL_OFF = 1.3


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


@dataclass
class Pace:
    """The time of one pass through a model, from the layers that have run so far.

    `layers` and `head` give the multiply-adds of each layer and of the logits. Layers with the
    same number are of one kind. A kind has a price once `tries` of its layers have run.
    """

    layers: Sequence[int]
    head: int = 0
    tries: int = 2
    seconds: dict[int, list[float]] = field(default_factory=dict)

    @cached_property
    def samples(self) -> list[int]:
        """The first layers of the kinds that matter most. A shallow model can spare none."""
        kinds = sorted(self._by_kind, key=lambda kind: -kind * len(self._by_kind[kind]))
        few = kinds[: len(self.layers) // (_LAYERS_FOR_A_SAMPLE * self.tries)]
        return sorted(layer for kind in few for layer in self._by_kind[kind][: self.tries])

    @cached_property
    def _by_kind(self) -> dict[int, list[int]]:
        by_kind = defaultdict(list)
        for layer, kind in enumerate(self.layers):
            by_kind[kind].append(layer)
        return by_kind

    def seconds_from(self, layer: int) -> float | None:
        """A kind's first layer also loads kernels. What has no price goes by its arithmetic."""
        timed = {kind: own for kind, own in self.seconds.items() if len(own) >= self.tries}
        if not (prices := {kind: fmean(own[1:] or own) for kind, own in timed.items()}):
            return None
        rate, left = sum(prices.values()) / sum(prices), Counter(self.layers[layer:])
        return rate * self.head + sum(n * prices.get(kind, rate * kind) for kind, n in left.items())


class Forecast:
    """Passes a job's progress on, and notes how long the whole job will take.

    The pass that is running is timed on its own layers. Those to come are timed in a rehearsal,
    in which a pass runs only its `samples`: what they cost does not follow from their arithmetic.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress, self._start = progress, monotonic()
        self._ahead: dict[str, Pace] = {}
        self._said = 0.0
        self.may_rehearse, self.is_rehearsing = progress is not silent, False

    def __call__(self, event: Note | Step) -> None:
        if not self.is_rehearsing:
            self._progress(event)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        self.is_rehearsing = True
        try:
            yield
        finally:
            self.is_rehearsing = False

    def begin(self, stage: str, layers: Sequence[int], head: int, on_gpu: bool) -> Pace:
        if self.is_rehearsing:  # which is work thrown away, and a CPU needs no warming up
            self._ahead[stage] = Pace(layers, head, tries=2 if on_gpu else 1)
            return self._ahead[stage]
        self.may_rehearse = False
        self._ahead.pop(stage, None)
        return Pace(layers, head)

    @contextmanager
    def timing(self, pace: Pace, layer: int) -> Iterator[None]:
        """A first figure waits for the samples, and a correction for a quarter of the pass."""
        start = monotonic()
        yield
        pace.seconds.setdefault(pace.layers[layer], []).append(monotonic() - start)
        is_sampled = not self._said and layer >= max(pace.samples, default=0)
        if not self.is_rehearsing and (is_sampled or 4 * (layer + 1) >= len(pace.layers)):
            later = (each.seconds_from(0) for each in self._ahead.values())
            if None not in (left := [pace.seconds_from(layer + 1), *later]):
                self._say(monotonic() - self._start + sum(filter(None, left)))

    def _say(self, seconds: float) -> None:
        is_near = self._said / _WELL_OFF < seconds < self._said * _WELL_OFF
        if not is_near and max(seconds, self._said) >= _WORTH_SAYING:
            self._said = seconds
            self._progress(Note(f"The whole job will take about {_spelled(seconds)}."))


def _spelled(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.2g} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def launched_rank() -> int | None:
    """This process's rank, if it is one of several that torchrun started. Only rank 0 reports."""
    several = os.environ.get("WORLD_SIZE", "1") != "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return int(os.environ["RANK"]) if several else None
