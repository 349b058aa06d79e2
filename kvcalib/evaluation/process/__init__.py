"""`--run`: start the user's own engine, read what it loaded, and score held-out text in it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvcalib.engines.launch import TITLES
from kvcalib.engines.lora import adapters_in
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch, predict
from kvcalib.findings import Code, Remedy
from kvcalib.options import CompareOptions
from kvcalib.prediction import Prediction

from .ask import Reply, ask_launch, ask_reference, engine_text, time_launch
from .corrected import as_failed, as_seen
from .observation import observe
from .running import EngineFailure
from .sglang import SGLANG
from .vllm import VLLM

DRIVERS = {driver.name: driver for driver in (VLLM, SGLANG)}


def score(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """The engine has the last word on what it can serve, so each launch is started.

    The 16-bit reference is started once and last, to score what all of them have generated.
    """
    driver, scored, replies = DRIVERS[launches[0].engine], list(launches), {}
    for number, each in enumerate(launches):
        try:
            replies[number] = ask_launch(
                driver, given, each.prediction.command, each.is_unscaled_baseline
            )
        except EngineFailure as failure:
            scored[number] = _failed(given, each, failure)
    if not replies:
        return scored
    truth = ask_reference(
        driver, given, launches[min(replies)].prediction.command, [*replies.values()]
    )
    rereads = np.split(truth.scores["reread"], len(replies))
    for (number, ours), reread in zip(replies.items(), rereads, strict=True):
        each, its_truth = (
            launches[number],
            replace(truth, scores={**truth.scores, "reread": reread}),
        )
        try:
            if isinstance(given.options, CompareOptions) and not each.is_unscaled_baseline:
                each = replace(
                    each, speed=time_launch(driver, given, each.prediction.command, truth.seen)
                )
            scored[number] = _with_replies(given, each, ours, its_truth)
        except EngineFailure as failure:
            scored[number] = _failed(given, each, failure)
    return scored


def _failed(given: CheckInput, launch: CheckedLaunch, failure: EngineFailure) -> CheckedLaunch:
    message, fix = f"{TITLES[launch.engine]} {failure}", failure.where
    if failure.is_nan and launch.prediction.kv_cache_dtype.is_calibrated:
        message += ". Where the cast to fp8 does not clamp, a scale that is too small does that."
        fix = Remedy("calibrate", after=f"If the NaN stays, use a 16-bit cache. {fix}")
    finding = Code.ENGINE_FAILURE.finding(message, fix, launch.engine)
    return _corrected(given, launch, as_failed(launch.prediction, finding, failure.version))


def _with_replies(
    given: CheckInput, launch: CheckedLaunch, ours: Reply, truth: Reply
) -> CheckedLaunch:
    if not launch.is_unscaled_baseline:
        seen = as_seen(
            DRIVERS[launch.engine],
            launch.prediction,
            launch.launch,
            given.checkpoint,
            ours.seen,
            truth.seen,
        )
        launch = _corrected(given, launch, seen)
    if given.options.task:
        mine, theirs = (given.tasks.questions.replies_in(each.scores) for each in (ours, truth))
        launch = replace(launch, tasks=given.tasks.results(mine, theirs, launch.prediction))
    adapters = adapters_in(launch.prediction.command) if "0/prefill" in ours.scores else []
    findings = [f for f in launch.findings if not (adapters and f.code == Code.UNMEASURED_ADAPTER)]
    if not ours.scores.get("generating_speculated", [True])[0]:
        message = "The engine drafted no token as it generated, so speculation is untested."
        fix = f"Test a greater length, or accept it with `--allow {Code.UNMODELLED_FLAG}`."
        findings.append(Code.UNMODELLED_FLAG.finding(message, fix, launch.engine))
    return replace(
        launch,
        findings=tuple(findings),
        observation=observe(ours, truth, engine_text(given), given.options, adapters),
        served_length=ours.seen.max_length,
    )


def _corrected(given: CheckInput, launch: CheckedLaunch, observed: Prediction) -> CheckedLaunch:
    """The static check again, on what the engine showed."""
    (again,) = predict(given, launch.launch, observed)
    return replace(launch, prediction=again.prediction, findings=again.findings)
