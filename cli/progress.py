"""Progress on stderr: bars on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from kvcalib.progress import Note, Progress, Step
from kvcalib.report.wording import printable

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_display() -> Iterator[Progress]:
    console = Console(file=sys.stderr, soft_wrap=True)
    stage = bars.TextColumn("{task.description}", markup=False)
    columns = (stage, *bars.Progress.get_default_columns()[1:], bars.TimeElapsedColumn())
    display = bars.Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
    tasks: dict[str, bars.TaskID] = {}
    last_line = time.monotonic()

    def report(event: Note | Step) -> None:
        nonlocal last_line
        if isinstance(event, Note):
            console.print(Text(printable(event.text)))
        elif console.is_terminal:
            if event.stage not in tasks:
                display.start()
                tasks[event.stage] = display.add_task(printable(event.stage))
            display.update(tasks[event.stage], completed=event.done, total=event.total)
        elif event.done and (
            event.done == event.total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        ):
            console.print(Text(f"{printable(event.stage)}: {event.done / event.total:.0%}"))
            last_line = time.monotonic()

    try:
        yield report
    finally:
        if tasks:
            display.stop()
