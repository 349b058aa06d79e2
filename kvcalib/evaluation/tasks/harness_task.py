"""An lm-eval task, group or tag. kvcalib runs the model, and lm-eval marks the replies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from statistics import fmean
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from kvcalib.data.rows import Row
from kvcalib.errors import DataError, OptionError

from .harness import contained
from .paired import Marks
from .questions import Forced, Prompt, Questions, Replies

_BY_CHOICE = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Tokens(TemplateLM):  # type: ignore[misc]
    """lm-eval's requests as token ids, cut as its Hugging Face backend cuts them.

    `longest` is the most tokens that a forced question may have, its answer included.
    """

    def __init__(self, tokenizer: Any, context: int, longest: int) -> None:
        super().__init__()
        self.tokenizer, self._context, self._longest = tokenizer, context, longest

    def forced(self, request: Any) -> list[Forced]:
        """A long text comes in several windows."""
        if request.request_type == "loglikelihood":
            pairs = self.loglikelihood([request], disable_tqdm=True)
        else:
            ids, width = self.tok_encode(request.args[0]), self._longest - 1
            windows = get_rolling_token_windows(ids, self.prefix_token_id, width, 1)
            pairs = map(make_disjoint_window, windows)
        return [self._cut(request, context, answer) for context, answer in pairs]

    def _cut(self, request: Any, context: list[int], answer: list[int]) -> Forced:
        if not (context and 0 < len(answer) < self._longest):
            raise DataError(
                f"{request.task_name}, document {request.doc_id}: its context has "
                f"{len(context):,} tokens and its answer {len(answer):,}.",
                f"Each needs at least one, and the answer fewer than {self._longest:,}.",
            )
        ids = np.array((context + answer)[-self._longest :], np.int32)
        return Forced(ids, len(ids) - len(answer))

    def prompt(self, request: Any, seed: int) -> Prompt:
        text, settings = request.args[0], normalize_gen_kwargs(request.args[1])
        most = settings["max_gen_toks"]
        if most >= self._context:
            raise OptionError(
                f"{request.task_name} generates up to {most:,} tokens, and the context has only "
                f"{self._context:,}.",
                "Raise any --max-model-len, or lower max_gen_toks in the task's file.",
            )
        ids = (self.tok_encode(text) or [self.prefix_token_id])[most - self._context :]
        sampling = {"temperature": 0, "seed": seed}
        sampling |= {name: settings[name] for name in _SAMPLING if settings.get(name) is not None}
        stop = tuple(filter(None, settings["until"]))
        return Prompt(np.array(ids, np.int32), most, stop, sampling)

    def text(self, prompt: Prompt, generated: Row) -> str:
        whole = self.tokenizer.decode(generated.tolist(), skip_special_tokens=True)
        return str(postprocess_generated_text(whole, list(prompt.stop), None))

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        if add_special_tokens is None:  # a text may bring its own BOS
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> Any:
        return [(context, answer) for _, context, answer in requests]

    loglikelihood_rolling = generate_until = None  # abstract in the base class, and never called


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
            for task in tasks:
                _drop_repeats(task)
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
        for request, asked in self.asked:
            request.resps = self._responses(request, asked, replies)
        numbers: dict[str, int] = {}
        by_task = [_marks(task, self.margin, numbers) for task in self.tasks]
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


def _question(task: Any, doc: Any) -> str:
    """What a document asks, whatever its id, its examples and the order of its choices."""
    target = task.doc_to_target(doc)
    choices = task.doc_to_choice(doc) if task.OUTPUT_TYPE == "multiple_choice" else ()
    return repr((task.doc_to_text(doc), sorted(choices), isinstance(target, str) and target))


def _documents(task: Any) -> list[list[Any]]:
    return [list(own) for _, own in groupby(task.instances, lambda request: request.doc_id)]


def _drop_repeats(task: Any) -> None:
    """A question that is asked again is no more evidence, but would narrow the interval."""
    first: dict[str, list[Any]] = {}
    for requests in _documents(task):
        first.setdefault(_question(task, requests[0].doc), requests)
    task.instances[:] = chain.from_iterable(first.values())


def _marks(task: Any, margin: float, numbers: dict[str, int]) -> list[Marks]:
    """One for each metric under each filter, in the task's own order.

    Their rows are the `numbers` of their questions, which other tasks may ask too.
    """
    task.apply_filters()
    documents = _documents(task)
    rows = [numbers.setdefault(_question(task, own[0].doc), len(numbers)) for own in documents]
    aggregations, directions, found = task.aggregation(), task.higher_is_better(), []
    for filter_name in task.instances[0].filtered_resps:
        items: dict[str, dict[int, Any]] = {metric: {} for metric in aggregations}
        for row, requests in zip(rows, documents, strict=True):
            responses = [request.filtered_resps[filter_name] for request in requests]
            for metric, item in task.process_results(requests[0].doc, responses).items():
                items.setdefault(metric, {})[row] = item
        for metric in (metric for metric, own in items.items() if own):
            higher = directions.get(metric) is not False
            found.append(
                Marks(
                    name=task.task_name,
                    metric=metric if filter_name == "none" else f"{metric},{filter_name}",
                    items=list(items[metric].values()),
                    rows=list(items[metric]),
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
            once: dict[int, tuple[int, Any]] = {}
            for n, part in enumerate(own):
                for row, item in zip(part.rows or (), part.items, strict=True):
                    once.setdefault(row, (n, item))
            weights = [len(part.items) if config.weight_by_size else 1 for part in own]
            floors = [part.floor for part in own if part.floor is not None]
            found.append(
                replace(
                    own[0],
                    name=group.name,
                    items=list(once.values()),
                    rows=None,
                    aggregate=partial(_weighted, own, weights),
                    floor=fmean(floors, weights) if len(floors) == len(own) else None,
                )
            )
    return found


def _weighted(parts: Sequence[Marks], weights: Sequence[int], items: list[Any]) -> float:
    by_part = {n: [item for _, item in own] for n, own in groupby(items, lambda pair: pair[0])}
    scores = [parts[n].aggregate(own) for n, own in by_part.items()]
    return fmean(scores, [weights[n] for n in by_part])
