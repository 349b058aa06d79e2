"""Task scores as tables and words, and the plot of retrieval by depth and length."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from kvcalib.results import TaskResult, TaskScore

from .plots import Plot, plot
from .tables import Table
from .wording import figure

_OUTCOMES = {
    "dropped": "drops",
    "unable": "tells nothing",
    "unclear": "too few to tell",
    "noisy": "within noise",
    "held": "within margin",
}
_HEADERS = ("questions", "score", "16-bit", "change", "95% interval", "outcome")
# Of a cell of the plot: its colour, and its entry in the legend.
_CELLS = {
    "held": ("#dde8f9", "within margin"),
    "noisy": ("#faf1cf", "within noise"),
    "unclear": ("#f7d9a8", "may drop"),
    "dropped": ("#f0a9a9", "drops"),
    "unable": ("#e8ebf0", "tells nothing"),
}


def task_table(tasks: Sequence[TaskResult]) -> Table:
    """Each task, and under it its worst part, if one drops or leaves a doubt."""
    several = len({task.engine for task in tasks}) > 1
    rows: list[tuple[str, TaskScore]] = []
    for task in tasks:
        engine = f" in {task.engine}" if several else ""
        rows.append((f"{task.name}, {task.metric}{engine}", task))
        if worst := _worst_part(task):
            rows.append((f"worst part: {_part_name(task, worst)}", worst))
    return _table("task", rows)


def part_table(task: TaskResult) -> Table:
    """Cells are left to the plot, unless they drop."""
    parts = (part for part in task.parts if not part.is_cell or part.outcome == "dropped")
    return _table(task.name, [(_part_name(task, part), part) for part in parts])


def outcome(task: TaskResult) -> str:
    """Of the whole and its parts together."""
    worst = _worst_part(task)
    if task.outcome == "dropped" or worst is None:
        return _OUTCOMES[task.outcome]
    if worst.outcome == "dropped" or task.outcome == "held":
        return f"{_OUTCOMES[worst.outcome]} at {_part_name(task, worst)}"
    return _OUTCOMES[task.outcome]


def summary(task: TaskResult) -> str:
    """What follows a task's score."""
    return f"{task.metric}; {_score(task.reference_score)} with a 16-bit cache: {outcome(task)}"


def retrieval_plots(tasks: Sequence[TaskResult]) -> list[Plot]:
    several = len({task.engine for task in tasks}) > 1
    return [
        plot(
            "Retrieval by depth and length" + (f", in {task.engine}" if several else ""),
            partial(_grid, cells),
        )
        for task in tasks
        if (cells := [part for part in task.parts if part.is_cell])
    ]


def _worst_part(task: TaskResult) -> TaskScore | None:
    """A lone cell or metric that the model cannot do is no doubt about the task."""
    for sought in ("dropped", "unclear", "unable"):
        parts = [part for part in task.parts if part.outcome == sought]
        if sought == "unable":
            parts = [part for part in parts if part.is_band and task.outcome != "unable"]
        if parts:
            return max(parts, key=lambda part: part.share_lost)
    return None


def _part_name(task: TaskResult, part: TaskScore) -> str:
    if part.length or part.depth:
        return part.name
    return part.metric if part.name == task.name else f"{part.name}, {part.metric}"


def _table(title: str, scores: Sequence[tuple[str, TaskScore]]) -> Table:
    rows = [
        [
            name,
            f"{each.questions:,}",
            _score(each.score),
            _score(each.reference_score),
            _change(each.score - each.reference_score),
            " to ".join(map(_change, each.interval)) if each.interval else "-",
            _OUTCOMES[each.outcome],
        ]
        for name, each in scores
    ]
    failed = [row for row, (_, each) in enumerate(scores) if each.outcome == "dropped"]
    return Table([title, *_HEADERS], rows, failed=failed)


def _score(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 10 else figure(value)


def _change(value: float) -> str:
    return ("+" if 0 < value <= math.inf else "") + _score(value)


def _grid(cells: Sequence[TaskScore], axes: Axes) -> None:
    """Each cell has the share found with the cache and, in brackets, with a 16-bit one."""
    lengths = sorted({cell.length or 0 for cell in cells})
    depths = sorted({cell.depth or "" for cell in cells})
    legend = {outcome: label for outcome, (_, label) in _CELLS.items()}
    for cell in cells:
        x, y = lengths.index(cell.length or 0), depths.index(cell.depth or "")
        colour, label = _CELLS[cell.outcome][0], legend.pop(cell.outcome, None)
        axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, fc=colour, lw=0, label=label))
        text = f"{100 * cell.score:.0f} ({100 * cell.reference_score:.0f})"
        axes.text(x, y, text, ha="center", va="center", color="#17212f", size=8)
    axes.set_position((0.2, 0.165, 0.785, 0.69))
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), depths)
    axes.set(xlim=(-0.5, len(lengths) - 0.5), ylim=(len(depths) - 0.5, -0.5))
    axes.set_xlabel("tokens; % found (and with 16 bits)")
    axes.grid(False)
