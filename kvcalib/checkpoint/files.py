"""How a checkpoint's bytes are read, whether they lie in a folder or on the hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from kvcalib.errors import CheckpointError

RESTORE = "Download or copy the file again."
_LFS_POINTER = b"version https://git-lfs"


class Files(Protocol):
    @property
    def name(self) -> str:
        """The folder or model id, as the user gave it."""

    @property
    def revision(self) -> str | None:
        """The hub commit, if there is one."""

    @property
    def caveat(self) -> str | None:
        """Why the listing may lack some of the model's files, as a sentence for the user."""

    def listing(self) -> tuple[str, ...]:
        """The top-level files."""

    def chat_templates(self) -> tuple[str, ...]:
        """The paths of the named chat templates, the only files of a model in a subfolder."""

    def changed(self) -> list[str]:
        """The shards and configs that are no longer as they were when this was opened."""

    def size(self, file: str) -> int: ...

    def read(self, file: str, start: int, length: int) -> bytes:
        """Read a byte range without fetching the rest of the file."""

    def fetch(self, files: Iterable[str]) -> Path:
        """Make sure that these files are on disk, and return their folder."""


def check_not_pointer(files: Files, file: str, start: bytes) -> None:
    """`start` is the file's first bytes: pass at least 8 of a shard, and more of a text file."""
    if len(start) >= 8 and _LFS_POINTER.startswith(start[: len(_LFS_POINTER)]):
        raise CheckpointError(
            f"{files.name}/{file} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that folder.",
        )


@contextmanager
def reading(model: str | Path) -> Iterator[None]:
    """Turn the system's errors into a CheckpointError."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or model}: {error.strerror}.",
            "Check that the checkpoint is complete and readable.",
        ) from error


def escaped(name: str) -> str:
    """A file's name as valid text. It differs from `name` only if that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()
