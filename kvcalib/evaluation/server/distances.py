"""Score the server's tokens with the unquantised model, and with a simulated cache beside it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kvcalib.data.rows import Row
from kvcalib.evaluation.divergence import least_kl, sampled_kl
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.runtime.job import Job

from .ask import Question
from .replies import Completion

# A token is recalled if the model gives it this much, and this much less without the passage.
_RECALLED_LOGPROB = -2.0
_RECALL_GAIN = 3.0

_Step = tuple[Question, int]


@dataclass(frozen=True)
class Distance:
    """From the unquantised model at one step, in nats."""

    logprob: float  # the difference in the log-probability of the server's token
    kl: float
    choice: float  # how far the chosen token is below the model's best; 0 if it was sampled


@dataclass(frozen=True)
class Token:
    """One step of an answer. `recalled` means that the model needs the passage for it."""

    question: Question
    step: int
    listed: int
    server: Distance
    own: Distance
    recalled: bool

    @property
    def position(self) -> int:
        """Of the token whose logits these are."""
        return len(self.question.prompt) - 1 + self.step


def measure_distances(
    job: Job, cache: QuantisedCache, completions: Mapping[Question, Completion]
) -> list[Token]:
    """Teacher-forced on the server's own tokens."""
    texts = [np.append(q.prompt, c.token_ids[:-1]).astype(np.int32) for q, c in completions.items()]
    passages = list(dict.fromkeys(q.passage for q in completions if q.passage))
    # Each passage's repeat is also scored after the prompt's first token alone.
    first = next(question.prompt[:1] for question in reversed(list(completions)))
    rows, homes = _shared_rows([*texts, *(np.append(first, p.tokens) for p in passages)])
    alone = dict(zip(passages, homes[len(texts) :], strict=True))

    steps: dict[tuple[int, int], list[_Step]] = defaultdict(list)
    for (question, completion), home in zip(completions.items(), homes, strict=False):
        for step in range(len(completion.token_ids)):
            steps[home, len(question.prompt) - 1 + step].append((question, step))
    controls = {(alone[p], n): p.tokens[n] for p in passages for n in range(len(p.tokens))}

    distances: dict[_Step, tuple[Distance, Distance]] = {}
    with_passage, without = {}, {}
    streams = [None, cache]
    with job.forward(
        job.batches(rows), streams, stage="Scoring the server", logits=True
    ) as forward:
        for layer in forward.layers():
            for layer_step in layer.steps():
                layer_step.advance(None)
                layer_step.advance(cache, cache.run)
        for logits in forward.logits():
            places = list(zip(logits.rows.tolist(), logits.positions.tolist(), strict=True))
            asked = [(n, step) for n, place in enumerate(places) for step in steps.get(place, ())]
            if not asked and controls.keys().isdisjoint(places):
                continue
            truth = logits.streams[None].float().log_softmax(-1)
            distances |= _distances(truth, logits.streams[cache], asked, completions)
            for index, place in enumerate(places):
                if place in controls:
                    without[place] = truth[index, controls[place]].item()
            for index, (question, step) in asked:
                if question.passage:
                    right = question.passage.tokens[question.cue + step]
                    with_passage[question, step] = truth[index, right].item()

    def recalled(question: Question, step: int) -> bool:
        if not question.passage:
            return False
        logprob = with_passage[question, step]
        gain = logprob - without[alone[question.passage], question.cue + step]
        return logprob > _RECALLED_LOGPROB and gain > _RECALL_GAIN

    return [
        Token(question, step, len(listed), *distances[question, step], recalled(question, step))
        for question, completion in completions.items()
        for step, listed in enumerate(completion.listed)
    ]


def _shared_rows(texts: Sequence[Row]) -> tuple[list[Row], list[int]]:
    """The fewest rows such that each text starts one, and which one that is."""
    rows: list[Row] = []
    homes = [0] * len(texts)
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        text = texts[index]
        started = (n for n, row in enumerate(rows) if np.array_equal(row[: len(text)], text))
        homes[index] = next(started, len(rows))
        if homes[index] == len(rows):
            rows.append(text)
    return rows, homes


def _distances(
    truth: Tensor,
    own_logits: Tensor,
    asked: Sequence[tuple[int, _Step]],
    completions: Mapping[Question, Completion],
) -> Iterator[tuple[_Step, tuple[Distance, Distance]]]:
    """The server's and our own, for which we list as many tokens as the server did.

    `asked` gives each step with its row of the two tensors.
    """
    likeliest = {(q, step): _likeliest(q, completions[q].listed[step]) for _, (q, step) in asked}

    def count(item: tuple[int, _Step]) -> int:
        return len(likeliest[item[1]])

    for listed_count, alike in groupby(sorted(asked, key=count), count):
        rows, steps = map(list, zip(*alike, strict=True))
        # A server's logits have 16 bits, which matters where they are as large as GPT-2's.
        true, own = truth[rows], own_logits[rows].bfloat16().float().log_softmax(-1)
        best = own.argmax(1, keepdim=True)
        chosen = best.new_tensor([[completions[q].token_ids[step]] for q, step in steps])
        claimed = own.new_tensor([[completions[q].logprobs[step]] for q, step in steps])
        errors = [each - true.gather(1, chosen) for each in (claimed, own.gather(1, chosen))]
        if listed_count:
            ids = best.new_tensor([list(likeliest[step]) for step in steps])
            logprobs = own.new_tensor([list(likeliest[step].values()) for step in steps])
            top = own.topk(listed_count)
            kls = [least_kl(true, ids, logprobs), least_kl(true, top.indices, top.values)]
        else:
            kls = [sampled_kl(error[:, 0]) for error in errors]
        greedy = own.new_tensor([[question.seed is None] for question, _ in steps])
        below = [greedy * (true.amax(1, keepdim=True) - true.gather(1, x)) for x in (chosen, best)]
        server, ours = map(_side, errors, kls, below)
        yield from zip(steps, zip(server, ours, strict=True), strict=True)


def _likeliest(question: Question, listed: dict[int, float]) -> dict[int, float]:
    """A sampled token is listed too, however unlikely. Then it is the last."""
    if question.seed is None:
        return listed
    return dict(sorted(listed.items(), key=lambda item: -item[1])[:-1])


def _side(error: Tensor, kl: Tensor, choice: Tensor) -> list[Distance]:
    return [Distance(*step) for step in torch.cat([error.abs(), kl[:, None], choice], 1).tolist()]
