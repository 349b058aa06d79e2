"""Teacher forcing in simulation: one read of a layer serves every cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvcalib.data.rows import Row, Rows
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.tasks.questions import Forced, Replies
from kvcalib.prediction import Prediction
from kvcalib.results import TaskResult
from kvcalib.runtime.job import Job

from .cache import PhaseCaches, QuantisedCache

Cache = QuantisedCache | None  # None is the 16-bit one
Scored = dict[tuple[Cache, int], NDArray[np.float64]]

# A pass keeps every row's hidden states, and a task may have tens of millions of tokens.
_BATCHES_A_PASS = 32
_STAGE = "Scoring tasks"


def simulate_tasks(
    given: CheckInput, predictions: Sequence[Prediction]
) -> list[tuple[TaskResult, ...]]:
    """With each launch's scales, in its phase that rounds the most."""
    forced, reference = given.tasks.questions.forced, given.reference_job
    truth = replies_of(reference, forced, [None])[None] if reference else None
    results = {}
    for job, alike in given.jobs_for(predictions):
        caches = {number: PhaseCaches.of(each).coarsest for number, each in alike.items()}
        streams: list[Cache] = [*([] if truth else [None]), *dict.fromkeys(caches.values())]
        replies = replies_of(job, forced, streams)
        truth = truth or replies[None]
        for number, cache in caches.items():
            results[number] = given.tasks.results(replies[cache], truth, alike[number])
    return [results[number] for number in range(len(predictions))]


def rehearse_tasks(given: CheckInput, predictions: Sequence[Prediction]) -> None:
    """As many streams as `simulate_tasks` runs, for `Job.rehearse`."""
    for job, alike in given.jobs_for(predictions):
        caches = dict.fromkeys(PhaseCaches.of(each).coarsest for each in alike.values())
        replies_of(job, given.tasks.questions.forced, [None, *caches])


def replies_of(job: Job, forced: Sequence[Forced], caches: Sequence[Cache]) -> dict[Cache, Replies]:
    """Choices that differ only in their last token share a row."""
    sharing: dict[bytes, dict[int, Forced]] = defaultdict(dict)
    for number, question in enumerate(forced):
        sharing[question.ids[:-1].tobytes()][number] = question
    groups = sorted(sharing.values(), key=lambda group: -len(_row(group)))
    text = Rows(tuple(map(_row, groups)), "the tasks")
    job.announce("Scoring", text)
    scored: Scored = {}
    passes = list(_passes(groups, _BATCHES_A_PASS * job.compute.most_batch_tokens * job.ranks.size))
    stages = [_STAGE, *(f"{_STAGE}, pass {n + 1} of {len(passes)}" for n in range(1, len(passes)))]
    for stage, some in zip(stages, passes, strict=True):
        for share in job.on_every_rank(_run, job.ranks.share(some), caches, stage):
            scored |= share
    by_cache = {cache: [scored[cache, n] for n in range(len(forced))] for cache in caches}
    return {
        cache: Replies([each[0] for each in own], [each[1] > 0 for each in own])
        for cache, own in by_cache.items()
    }


def _row(group: Mapping[int, Forced]) -> Row:
    return next(iter(group.values())).ids[:-1]


def _passes(groups: Sequence[dict[int, Forced]], most: int) -> Iterator[list[dict[int, Forced]]]:
    some: list[dict[int, Forced]] = []
    tokens = 0
    for group in groups:
        if some and tokens + len(_row(group)) > most:
            yield some
            some, tokens = [], 0
        some.append(group)
        tokens += len(_row(group))
    yield some


def _run(
    job: Job, groups: Sequence[Mapping[int, Forced]], caches: Sequence[Cache], stage: str
) -> Scored:
    """[2, scored tokens] for each question: log-probabilities, and 1 for the likeliest token."""
    questions = {number: each for group in groups for number, each in group.items()}
    scored = {
        (cache, number): np.full((2, len(each.ids) - each.start), np.nan)
        for number, each in questions.items()
        for cache in caches
    }
    with job.forward(job.batches(list(map(_row, groups))), caches, stage=stage, logits=True) as run:
        for layer in run.layers():
            for step in layer.steps():
                for cache in caches:
                    step.advance(cache, cache.run if cache else None)
        for logits in run.logits():
            places = zip(logits.rows.tolist(), logits.positions.tolist(), strict=True)
            wanted = [
                (at, int(each.ids[position + 1]), number, position + 1 - each.start)
                for at, (row, position) in enumerate(places)
                for number, each in groups[row].items()
                if position + 1 >= each.start
            ]
            if not wanted:
                continue
            at, tokens, numbers, offsets = zip(*wanted, strict=True)
            for cache in caches:
                values = _scores(logits.streams[cache], at, tokens)
                for number, offset, pair in zip(numbers, offsets, values, strict=True):
                    scored[cache, number][:, offset] = pair
    return scored


def _scores(logits: torch.Tensor, at: Sequence[int], tokens: Sequence[int]) -> list[list[float]]:
    places, ids = torch.tensor([at, tokens], device=logits.device)
    logprobs = logits.float().log_softmax(-1)
    own = logprobs[places, ids]
    likeliest = (logprobs.argmax(-1)[places] == ids) & ~own.isnan()
    return torch.stack([own, likeliest.float()], 1).tolist()
