"""The one check behind `verify`, `compare` and the proofs of `calibrate` and `apply`."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol

from kvcalib.checkpoint.record import identify, weights_fingerprint
from kvcalib.findings import Finding
from kvcalib.results import Result, Subject

from .gates import judge
from .inputs import CheckInput
from .launches import CheckedLaunch


class Scorer(Protocol):
    """A module that measures launches, and returns them with its figures filled in."""

    def score(
        self, given: CheckInput, launches: Sequence[CheckedLaunch]
    ) -> list[CheckedLaunch]: ...


def check(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """Measure the predicted launches in every way that was asked for, and judge the figures."""
    for scorer in _scorers(given, launches):
        launches = scorer.score(given, launches)
    return [judge(given, launch) for launch in launches]


def _scorers(given: CheckInput, launches: Sequence[CheckedLaunch]) -> Iterator[Scorer]:
    """In the order that they run. Each imports torch, so each is imported when its turn comes."""
    options = given.options
    if options.static or not launches:
        return
    if options.run:  # first: it needs the GPU to itself, and corrects the prediction
        from . import process

        yield process
    elif not options.server and not any(each.to_simulate for each in launches):
        return
    if options.server:  # early, so that a wrong URL fails before the model has run
        from . import server

        yield server
    if given.simulates:
        from . import simulator

        yield simulator


def conclude(
    given: CheckInput,
    launches: Sequence[CheckedLaunch],
    findings: Iterable[Finding] = (),
    **more: Any,
) -> Result:
    """The verdict that all these launches pass. A command adds its own `findings` and fields."""

    def first(field: str) -> Any:
        return next(filter(None, (getattr(each, field) for each in launches)), None)

    shared = dict.fromkeys([*findings, *(f for each in launches for f in each.findings)])
    return Result(
        findings=tuple(shared),
        engines={each.engine: each.prediction for each in launches},
        qualities={each.engine: each.quality for each in launches if each.quality},
        observation=first("observation"),
        server=first("server"),
        server_info=first("server_info"),
        advice=first("advice"),
        tasks=tuple(task for each in launches for task in each.tasks or ()) or None,
        strict=given.options.strict,
        allowed=given.options.allow,
        subject=_subject(
            given, first("served_length"), bool(first("quality")), bool(first("observation"))
        ),
        **more,
    )


def _subject(given: CheckInput, served: int | None, simulated: bool, observed: bool) -> Subject:
    text = given.simulated_text if simulated else given.text if observed else None
    return Subject(
        **identify(given.checkpoint),
        weights_fingerprint=weights_fingerprint(given.checkpoint),
        context=given.checkpoint.decoder.context,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        served_length=served or given.served_length,
        data=str(text) if text else None,
        reference=identify(given.reference)["model"] if text and given.reference else None,
        device=given.compute.device_name if simulated else None,
        dtype=given.compute.name if simulated else None,
    )
