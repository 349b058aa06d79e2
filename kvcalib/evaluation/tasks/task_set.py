"""All the tasks of one check: their questions together, and the results of two runs of those."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from kvcalib.data.encode import Encoder
from kvcalib.errors import OptionError
from kvcalib.options import DEFAULT_LENGTH, CheckOptions
from kvcalib.prediction import Prediction
from kvcalib.results import TaskResult

from . import harness
from .paired import Marks, compared
from .preflight import RETRIEVAL
from .questions import Questions, Replies
from .retrieval import Retrieval

_RETRIEVAL_ROWS = {True: 16, False: 8}  # at each length, with a GPU and without


class Task(Protocol):
    @property
    def questions(self) -> Questions: ...

    def mark(self, replies: Replies) -> list[list[Marks]]:
        """For each result that it gives, the marks of the whole and then those of its parts."""


@dataclass(frozen=True)
class TaskSet:
    """`tasks` are by the name that the user gave."""

    tasks: Mapping[str, Task]
    margin: float

    @staticmethod
    def of(
        encoder: Encoder, options: CheckOptions, on_gpu: bool, served: int | None, tested: int
    ) -> "TaskSet":
        """No question is beyond the `served` length. --max-length takes retrieval further."""
        context = served or tested
        # An engine adds a token to every prompt. Our own path never reads a question's last one.
        longest = context - 1 if options.run else context + 1
        tasks: dict[str, Task] = {}
        for name in dict.fromkeys(options.task):
            if name == RETRIEVAL:
                length = min(tested if options.max_length else DEFAULT_LENGTH, tested, longest)
                rows = options.task_limit or _RETRIEVAL_ROWS[on_gpu]
                tasks[name] = Retrieval.of(encoder.tokenizer, length, rows, options.seed)
            else:
                tasks[name] = _from_harness(name, encoder, options, context, longest)
        return TaskSet(tasks, options.task_margin)

    @cached_property
    def questions(self) -> Questions:
        return sum((task.questions for task in self.tasks.values()), Questions())

    def results(
        self, ours: Replies, reference: Replies, launch: Prediction
    ) -> tuple[TaskResult, ...]:
        """From the replies with the launch's cache, and with a 16-bit one."""
        results = []
        for (name, task), *runs in zip(
            self.tasks.items(), self._by_task(ours), self._by_task(reference), strict=True
        ):
            with nullcontext() if name == RETRIEVAL else harness.contained(name):
                for mine, truth in zip(*map(task.mark, runs), strict=True):
                    results.append(
                        compared(mine, truth, self.margin, launch.engine, launch.observed)
                    )
        return tuple(results)

    def _by_task(self, replies: Replies) -> Iterator[Replies]:
        forced = prompts = slice(0, 0)
        for own in (task.questions for task in self.tasks.values()):
            forced, prompts = _next(forced, own.forced), _next(prompts, own.prompts)
            yield Replies(
                replies.logprobs[forced], replies.likeliest[forced], replies.generated[prompts]
            )


def _next(last: slice, items: Sequence[object]) -> slice:
    return slice(last.stop, last.stop + len(items))


def _from_harness(
    name: str, encoder: Encoder, options: CheckOptions, context: int, longest: int
) -> Task:
    tasks, group = harness.load(name, encoder.checkpoint.name, options.task_limit)
    generating = [own for own, task in tasks.items() if task.OUTPUT_TYPE == "generate_until"]
    if generating and not options.run:
        raise OptionError(
            f"{generating[0]} generates text, which takes an engine.",
            "Add --run, or choose a task that is scored by likelihood.",
        )
    # This imports lm-eval, which is now known to be there.
    from .harness_task import HarnessTask, Tokens

    tokens = Tokens(encoder.tokenizer, context, longest)
    margin, seed = options.task_margin, options.seed
    return HarnessTask.of(name, list(tasks.values()), group, tokens, margin, seed)
