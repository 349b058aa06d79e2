"""Score the server's tokens with the unquantised model, and with our own fp8 path beside it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcalib.data.rows import Row
from kvcalib.evaluation.cache import Fp8Cache
from kvcalib.runtime.job import Job

from .divergence import least_kl
from .prompts import Question
from .replies import Completion

# A token is recalled if the model gives it this much, and this much less without the passage.
_RECALLED_LOGPROB = -2.0
_RECALL_GAIN = 3.0


@dataclass(frozen=True)
class Distance:
    """From the unquantised model at one step, in nats."""

    logprob: float  # the difference in the log-probability of the server's token
    kl: float
    choice: float  # how far the chosen token is below the model's best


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


def score(job: Job, cache: Fp8Cache, completions: Mapping[Question, Completion]) -> list[Token]:
    """Teacher-forced on the server's own tokens."""
    texts = [np.append(q.prompt, c.token_ids[:-1]).astype(np.int32) for q, c in completions.items()]
    passages = list(dict.fromkeys(q.passage for q in completions if q.passage))
    # Each passage's repeat is also scored after the prompt's first token alone.
    first = next(question.prompt[:1] for question in reversed(list(completions)))
    rows, homes = _shared_rows([*texts, *(np.append(first, p.tokens) for p in passages)])
    alone = dict(zip(passages, homes[len(texts) :], strict=True))

    steps: dict[tuple[int, int], list[tuple[Question, int]]] = defaultdict(list)
    for (question, completion), home in zip(completions.items(), homes, strict=False):
        for step in range(len(completion.token_ids)):
            steps[home, len(question.prompt) - 1 + step].append((question, step))
    controls = {(alone[p], n): p.tokens[n] for p in passages for n in range(len(p.tokens))}

    distances, with_passage, without = {}, {}, {}
    streams = [None, cache]
    with job.forward(
        job.batches(rows), streams, stage="Scoring the server", logits=True
    ) as forward:
        for layer in forward.layers():
            for layer_step in layer.steps():
                layer_step.advance(None)
                layer_step.advance(cache, cache.run)
        for logits in forward.logits():
            places = zip(logits.rows.tolist(), logits.positions.tolist(), strict=True)
            for index, place in enumerate(places):
                if place not in steps and place not in controls:
                    continue
                truth = logits.streams[None][index].float().log_softmax(-1)
                # A server's logits have 16 bits, which matters where they are as large as GPT-2's.
                own = logits.streams[cache][index].bfloat16().float().log_softmax(-1)
                if place in controls:
                    without[place] = truth[controls[place]].item()
                for question, step in steps.get(place, ()):
                    distances[question, step] = _distances(truth, own, completions[question], step)
                    if question.passage:
                        right = question.passage.tokens[question.cue + step]
                        with_passage[question, step] = truth[right].item()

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
    truth: Tensor, own: Tensor, completion: Completion, step: int
) -> tuple[Distance, Distance]:
    """The server's and our own, for which we list as many tokens as the server did."""
    token, listed = completion.token_ids[step], completion.listed[step]
    top = own.topk(len(listed))
    ids = torch.stack([top.indices.new_tensor(list(listed)), top.indices])
    logprobs = torch.stack([own.new_tensor(list(listed.values())), top.values])
    kl, own_kl = least_kl(truth.expand(2, -1), ids, logprobs).tolist()
    figures = torch.stack([truth.max(), truth[token], own[token], truth[top.indices[0]]])
    best, true, ours, our_choice = figures.tolist()
    return (
        Distance(abs(completion.logprobs[step] - true), kl, best - true),
        Distance(abs(ours - true), own_kl, best - our_choice),
    )
