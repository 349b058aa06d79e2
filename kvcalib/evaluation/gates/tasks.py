"""Tasks' scores as findings. A task that tells nothing is a doubt, and never a pass."""

import math
from collections.abc import Iterator, Sequence

from kvcalib.evaluation.tasks.preflight import RETRIEVAL
from kvcalib.findings import Code, Finding
from kvcalib.results import TaskResult, TaskScore

_MOST_NAMED = 4


def judge_tasks(asked: Sequence[str], results: Sequence[TaskResult]) -> Iterator[Finding]:
    if asked and not results:
        yield Code.TASK_INCONCLUSIVE.finding(
            "No task was run, since the cache could not be measured.",
            "See the other findings for why.",
        )
    for task in results:
        yield from _judge(task)


def _judge(task: TaskResult) -> Iterator[Finding]:
    if dropped := [each for each in (task, *task.parts) if each.outcome == "dropped"]:
        yield _dropped(task, dropped)
    elif task.outcome == "unable":
        message = (
            f"{task.name} tells nothing: the model cannot do it with a 16-bit cache either. Its "
            f"{task.metric} is then {task.reference_score:.3g}, on {task.questions:,} questions."
        )
        fix = "Choose a task that this model can do, or raise any --task-limit."
        if task.name == RETRIEVAL:
            fix = _shorter(task) or "Choose a task that this model can do."
        yield Code.TASK_INCONCLUSIVE.finding(message, fix, task.engine)
    else:
        yield from _gaps(task)


def _dropped(task: TaskResult, dropped: Sequence[TaskScore]) -> Finding:
    """The whole if it dropped, and the worst part."""
    dropped = sorted(dropped, key=lambda each: -each.share_lost)
    parts = [each for each in dropped if each is not task]
    shown = [*([task] if task.outcome == "dropped" else []), *parts[:1]]
    message = " ".join(f"{_change(task, each)}." for each in shown)
    message += f" That is beyond the noise, and the margin of {shown[-1].margin:.3g}."
    if len(parts) > 1:
        message += f" In all, {len(parts)} of its {len(task.parts)} parts drop."
    fix = "Fix any other error first. A 16-bit cache loses nothing."
    if (share := dropped[0].share_lost) < 1:
        fix += f" To accept this loss, add `--task-margin {math.floor(100 * share + 1) / 100:g}`."
    return Code.TASK_DROP.finding(message, fix, task.engine)


def _gaps(task: TaskResult) -> Iterator[Finding]:
    """Where a task that has not dropped does not show that its score holds."""
    if unable := [part.name for part in task.parts if part.outcome == "unable" and part.is_band]:
        message = (
            f"{task.name} tells nothing at {'; '.join(unable[:_MOST_NAMED])}: with a 16-bit cache "
            "too, the model misses half of the values there, or more."
        )
        fix = _shorter(task) or "Choose a task that this model can do."
        yield Code.TASK_INCONCLUSIVE.finding(message, fix, task.engine)
    if unclear := [each for each in (task, *task.parts) if each.outcome == "unclear"]:
        message = (
            f"{_change(task, unclear[0])}. {unclear[0].questions:,} questions are too few to tell "
            f"a drop of {unclear[0].margin:.3g}, the margin, from noise."
        )
        fix = "Ask more questions with a higher --task-limit, or raise --task-margin."
        yield Code.TASK_INCONCLUSIVE.finding(message, fix, task.engine)


def _shorter(task: TaskResult) -> str:
    """Advice, if the model can do retrieval at shorter lengths only."""
    lengths = [part for part in task.parts if part.depth is None]
    able = next((n for n, part in enumerate(lengths) if part.outcome == "unable"), 0)
    return f"Add `--max-length {lengths[able - 1].length}`, which it can do." if able else ""


def _change(task: TaskResult, part: TaskScore) -> str:
    where = task.name if part.name == task.name else f"{task.name} ({part.name})"
    ends = part.interval
    noise = f" (95% interval of the change {ends[0]:+.3g} to {ends[1]:+.3g})" if ends else ""
    return (
        f"In {where}, {part.metric} is {part.score:.3g}, against {part.reference_score:.3g} with "
        f"a 16-bit cache{noise}"
    )
