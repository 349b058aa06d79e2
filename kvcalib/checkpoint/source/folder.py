"""Where a checkpoint's bytes come from: a folder, or a Hugging Face repository."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kvcalib.checkpoint import filenames
from kvcalib.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_POINTER = b"version https://git-lfs"
RESTORE = "Download or copy the file again."


class Files(Protocol):
    @property
    def name(self) -> str:
        """The folder or model id, as the user gave it."""

    @property
    def revision(self) -> str | None:
        """The hub commit, if there is one."""

    @property
    def offline(self) -> bool:
        """Whether this is a cached copy of a repository, which may lack some of its files."""

    def listing(self) -> tuple[str, ...]:
        """Top-level files. A hub repository gives only those with well-known names."""

    def changed(self) -> list[str]:
        """The shards and configs that are no longer as they were when this was opened."""

    def size(self, file: str) -> int: ...

    def read(self, file: str, start: int, length: int) -> bytes:
        """Read a byte range without fetching the rest of the file."""

    def fetch(self, files: Iterable[str]) -> Path:
        """Make sure that these files are on disk, and return their folder."""


@dataclass(frozen=True)
class Folder:
    """`stamps` holds the name, size and modification time of each shard and config."""

    name: str
    stamps: frozenset[tuple[str, int, int]] = frozenset()
    revision: str | None = None
    offline: bool = False

    def listing(self) -> tuple[str, ...]:
        paths = sorted(Path(self.name).iterdir())
        for path in paths:
            needed = path.name in (
                *filenames.DOCUMENTS,
                *filenames.COMPANIONS,
                filenames.LONE_SHARD,
            )
            if needed and not path.exists():
                raise self._missing(path.name)
        return tuple(path.name for path in paths if path.is_file())

    def changed(self) -> list[str]:
        return sorted(file for file, *_ in self.stamps ^ _stamps(Path(self.name)))

    def size(self, file: str) -> int:
        with reading(self.name):
            if not Path(self.name, file).is_file():
                raise self._missing(file)
            return Path(self.name, file).stat().st_size

    def read(self, file: str, start: int, length: int) -> bytes:
        with reading(self.name), Path(self.name, file).open("rb", buffering=0) as stream:
            stream.seek(start)
            data = b""
            while len(data) < length and (more := stream.read(length - len(data))):
                data += more
        if len(data) < length:
            raise CheckpointError(f"{self.name}/{file} shrank while it was read.", RESTORE)
        return data

    def fetch(self, files: Iterable[str]) -> Path:
        return Path(self.name)

    def _missing(self, file: str) -> CheckpointError:
        path = Path(self.name, file)
        if path.is_symlink():
            fix = "Copy a folder out of the hub cache with `cp -L`, which follows its links."
            return CheckpointError(f"{path} is a broken link to {path.readlink()}.", fix)
        return CheckpointError(f"{path} is missing.", RESTORE)


def locate(model: str | Path, revision: str | None = None) -> Files:
    """Take `model` as a folder if there is one of that name, else as a hub id."""
    path = Path(model)
    if model != "" and path.is_dir():
        if revision is not None:
            raise CheckpointError(
                f"{model} is a folder, so it has no revision {revision!r}.",
                "Drop --revision, or give a Hugging Face model id.",
            )
        return Folder(str(model), _stamps(path))
    if path.is_file():
        raise CheckpointError(f"{model} is a file.", "Give the folder that holds config.json.")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"There is no folder {model}.", "Give a checkpoint folder or a Hugging Face model id."
        )
    from .hub import open_repository

    return open_repository(model, revision)


def check_not_pointer(files: Files, file: str, start: bytes) -> None:
    """`start` is the file's first bytes. Eight tell a shard, and a text takes more."""
    if len(start) >= 8 and _POINTER.startswith(start[: len(_POINTER)]):
        raise CheckpointError(
            f"{files.name}/{file} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that folder.",
        )


@contextmanager
def reading(model: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or model}: {error.strerror}.",
            "Check that the checkpoint is complete and readable.",
        ) from error


def _stamps(folder: Path) -> frozenset[tuple[str, int, int]]:
    paths = [*folder.glob("*.safetensors"), *(folder / file for file in filenames.DOCUMENTS)]
    states = {path.name: path.stat() for path in paths if path.is_file()}
    return frozenset((file, state.st_size, state.st_mtime_ns) for file, state in states.items())
