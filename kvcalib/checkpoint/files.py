"""Where a checkpoint's bytes come from: a folder, or a Hugging Face repository."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Files(Protocol):
    @property
    def name(self) -> str:
        """The folder or model id, as the user gave it."""

    @property
    def revision(self) -> str | None:
        """The hub commit, if there is one."""

    def listing(self) -> tuple[str, ...]:
        """Top-level files. A hub repository gives only those with well-known names."""

    def size(self, file: str) -> int: ...

    def read(self, file: str, start: int, length: int) -> bytes:
        """Read a byte range without fetching the rest of the file."""

    def fetch(self, files: Iterable[str]) -> Path:
        """Make sure that these files are on disk, and return their folder."""


@dataclass(frozen=True)
class Folder:
    name: str
    revision: str | None = None

    def listing(self) -> tuple[str, ...]:
        return tuple(sorted(path.name for path in Path(self.name).iterdir() if not path.is_dir()))

    def size(self, file: str) -> int:
        return Path(self.name, file).stat().st_size

    def read(self, file: str, start: int, length: int) -> bytes:
        with Path(self.name, file).open("rb", buffering=0) as stream:
            stream.seek(start)
            return stream.read(length)

    def fetch(self, files: Iterable[str]) -> Path:
        return Path(self.name)


def locate(model: str | Path, revision: str | None = None) -> Files:
    """Take `model` as a folder if there is one of that name, else as a hub id."""
    path = Path(model)
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(
                f"{model} is a folder, so it has no revision {revision!r}.",
                "Drop --revision, or give a Hugging Face model id.",
            )
        return Folder(str(model))
    if path.exists():
        raise CheckpointError(f"{model} is a file.", "Give the folder that holds config.json.")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"There is no folder {model}.", "Give a checkpoint folder or a Hugging Face model id."
        )
    from .hub import open_repository

    return open_repository(model, revision)
