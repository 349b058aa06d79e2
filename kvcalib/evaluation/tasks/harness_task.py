"""An lm-eval task, group or tag. kvcalib runs the model, and lm-eval marks the replies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from .harness import contained
from .harness_text import Tokens
from .paired import Marks
from .questions import Forced, Prompt, Questions, Replies

_BY_CHOICE = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")


@dataclass(frozen=True)
class HarnessTask:
    """`asked` has each of lm-eval's requests, and the numbers of the questions made from it."""

    name: str
    tasks: Sequence[Any]
    group: Any
    tokens: Tokens
    margin: float
    questions: Questions
    asked: Sequence[tuple[Any, range]]

    @staticmethod
    def of(
        name: str, tasks: Sequence[Any], group: Any, tokens: Tokens, margin: float, seed: int
    ) -> "HarnessTask":
        forced: list[Forced] = []
        prompts: list[Prompt] = []
        asked = []
        with contained(name):
            for request in (request for task in tasks for request in task.instances):
                if request.request_type == "generate_until":
                    numbers = range(len(prompts), len(prompts) + request.repeats)
                    prompts += [tokens.prompt(request, seed + number) for number in numbers]
                else:
                    first = len(forced)
                    forced += tokens.forced(request)
                    numbers = range(first, len(forced))
                asked.append((request, numbers))
        questions = Questions(tuple(forced), tuple(prompts))
        return HarnessTask(name, tasks, group, tokens, margin, questions, asked)

    def mark(self, replies: Replies) -> list[list[Marks]]:
        """A group with scores of its own is one result. Otherwise each task is."""
        for request, numbers in self.asked:
            request.resps = self._responses(request, numbers, replies)
        by_task = [_marks(task, self.margin) for task in self.tasks]
        # lm-eval would take a NaN for the best choice, and in some tasks the first is always right.
        if any(np.isnan(logprobs).any() for logprobs in replies.logprobs):
            by_task = [[replace(m, aggregate=lambda _: math.nan) for m in own] for own in by_task]
        if self.group is None:
            return by_task
        parts = [marks for own in by_task for marks in own]
        wholes = _group_marks(self.group, parts)
        return [[*wholes, *(replace(part, floor=None) for part in parts)]] if wholes else by_task

    def _responses(self, request: Any, numbers: range, replies: Replies) -> list[Any]:
        if request.request_type == "generate_until":
            prompts = self.questions.prompts
            return [self.tokens.text(prompts[n], replies.generated[n]) for n in numbers]
        logprob = sum(float(replies.logprobs[n].sum()) for n in numbers)
        if request.request_type == "loglikelihood_rolling":
            return [logprob] * int(request.repeats)
        return [(logprob, bool(replies.likeliest[numbers[0]].all()))] * int(request.repeats)


def _marks(task: Any, margin: float) -> list[Marks]:
    """One for each metric under each filter, in the task's own order."""
    task.apply_filters()
    documents = [list(own) for _, own in groupby(task.instances, lambda request: request.doc_id)]
    aggregations, directions, found = task.aggregation(), task.higher_is_better(), []
    for filter_name in task.instances[0].filtered_resps:
        items: dict[str, list[Any]] = {metric: [] for metric in aggregations}
        for requests in documents:
            responses = [request.filtered_resps[filter_name] for request in requests]
            for metric, item in task.process_results(requests[0].doc, responses).items():
                items.setdefault(metric, []).append(item)
        for metric in (metric for metric, own in items.items() if own):
            higher = directions.get(metric) is not False
            found.append(
                Marks(
                    name=task.task_name,
                    metric=metric if filter_name == "none" else f"{metric},{filter_name}",
                    items=items[metric],
                    aggregate=aggregations.get(metric, fmean),
                    higher_is_better=higher,
                    floor=_floor(task, metric, documents, margin) if higher else None,
                )
            )
    return found


def _floor(task: Any, metric: str, documents: Sequence[Sequence[Any]], margin: float) -> float:
    """A model that guesses, or scores less than the margin, has nothing to lose."""
    if task.OUTPUT_TYPE != "multiple_choice" or metric not in _BY_CHOICE:
        return margin
    chance = fmean(1 / len(task.doc_to_choice(requests[0].doc)) for requests in documents)
    return chance + max(margin, 2 * math.sqrt(chance * (1 - chance) / len(documents)))


def _group_marks(group: Any, parts: Sequence[Marks]) -> list[Marks]:
    """A group's score is the mean of its tasks', which may be weighted by their sizes."""
    found = []
    for config in group.aggregate_metric_list:
        by_filter = defaultdict(list)
        for part in parts:
            metric, _, filter_name = part.metric.partition(",")
            listed = config.filter_list is None or (filter_name or "none") in config.filter_list
            if metric == config.metric and listed:
                by_filter[filter_name].append(part)
        for own in by_filter.values():
            weights = [len(part.items) if config.weight_by_size else 1 for part in own]
            floors = [part.floor for part in own if part.floor is not None]
            found.append(
                replace(
                    own[0],
                    name=group.name,
                    items=[(n, item) for n, part in enumerate(own) for item in part.items],
                    aggregate=partial(_weighted, own, weights),
                    floor=fmean(floors, weights) if len(floors) == len(own) else None,
                )
            )
    return found


def _weighted(parts: Sequence[Marks], weights: Sequence[int], items: list[Any]) -> float:
    by_part = {n: [item for _, item in own] for n, own in groupby(items, lambda pair: pair[0])}
    scores = [parts[n].aggregate(own) for n, own in by_part.items()]
    return fmean(scores, [weights[n] for n in by_part])
