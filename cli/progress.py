"""Progress on stderr: bars on a terminal, plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from kvcalib.progress import Note, Progress, Step

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_display() -> Iterator[Progress]:
    console = Console(stderr=True, soft_wrap=True)
    columns = (*bars.Progress.get_default_columns(), bars.TimeElapsedColumn())
    display = bars.Progress(*columns, console=console, redirect_stdout=False)
    tasks: dict[str, bars.TaskID] = {}
    last_line = time.monotonic()

    def report(event: Note | Step) -> None:
        nonlocal last_line
        if isinstance(event, Note):
            console.print(Text(event.text))
        elif console.is_terminal:
            if event.stage not in tasks:
                display.start()
                tasks[event.stage] = display.add_task(event.stage)
            display.update(tasks[event.stage], completed=event.done, total=event.total)
        elif event.done and (
            event.done == event.total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        ):
            console.print(f"{event.stage}: {event.done / event.total:.0%}", highlight=False)
            last_line = time.monotonic()

    try:
        yield report
    finally:
        if tasks:
            display.stop()
