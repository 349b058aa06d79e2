"""stdout and stderr, which may be closed, full or ASCII-only, and which other code writes to."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from kvcalib.report.wording import printable

# The hub client redraws a download bar with a write that starts with a carriage return, and moves
# between bars with a write of nothing but "cursor up".
_LAYOUT = re.compile(r"([\n\t]|\A\r|\A(?:\x1b\[A)+\Z)")


class Descriptor(io.FileIO):
    """Keeps a failed write in `error`, and drops the rest.

    An exception would end a job for the sake of a progress line, and both rich and typer turn a
    broken pipe into status 1.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                return os.write(self.fileno(), data)
            except OSError as error:
                self.error = error
        return len(data)


def guard() -> Descriptor | None:
    """Replace stdout and stderr with streams that never raise, and return stdout's descriptor.

    A stream that a calling program has redirected is left to that program.
    """
    descriptor = None
    if sys.stdout is sys.__stdout__:
        sys.stdout, descriptor = _reopened(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr, _ = _reopened(sys.stderr, 2)
    return descriptor


def _reopened(stream: TextIO | None, number: int) -> tuple[TextIO, Descriptor]:
    if stream is None:
        # Closed at start. Writes still fail, and no checkpoint file can be given this number.
        os.dup2(os.open(os.devnull, os.O_RDONLY), number)
    descriptor = Descriptor(number, "w", closefd=False)
    encoding = stream.encoding if stream else "utf-8"
    buffer = io.BufferedWriter(descriptor)
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True), descriptor


class _Escaping:
    """A stream that shows control codes as text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        parts = _LAYOUT.split(text)
        parts[::2] = map(printable, parts[::2])
        self._stream.write("".join(parts))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def others_to_stderr() -> Iterator[None]:
    """Libraries and a model's own code may print, and may quote a file's name when they do."""
    stream: Any = _Escaping(sys.stderr)
    with redirect_stdout(stream), redirect_stderr(stream):
        yield
