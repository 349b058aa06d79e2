"""How a checkpoint's bytes are read: the interface, and a local folder. hub.py has the other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kvcalib.errors import CheckpointError

from . import filenames

RESTORE = "Download or copy the file again."
_LFS_POINTER = b"version https://git-lfs"
_NEEDED = (*filenames.DOCUMENTS, *filenames.COMPANIONS, filenames.LONE_SHARD)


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


@dataclass(frozen=True)
class Folder:
    """`when_opened` holds the name, size and modification time of each shard and config."""

    name: str
    when_opened: frozenset[tuple[str, int, int]] = frozenset()
    revision: str | None = None
    caveat: str | None = None

    def listing(self) -> tuple[str, ...]:
        paths = sorted(Path(self.name).iterdir())
        for path in paths:
            if path.name in _NEEDED and not path.exists():
                raise self._missing(path.name)
        return tuple(path.name for path in paths if path.is_file())

    def chat_templates(self) -> tuple[str, ...]:
        paths = Path(self.name, filenames.CHAT_TEMPLATES).glob("*.jinja")
        return tuple(sorted(f"{filenames.CHAT_TEMPLATES}/{path.name}" for path in paths))

    def changed(self) -> list[str]:
        return sorted(file for file, *_ in self.when_opened ^ _file_states(Path(self.name)))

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


def open_folder(name: str) -> Folder:
    return Folder(name, _file_states(Path(name)))


def _file_states(folder: Path) -> frozenset[tuple[str, int, int]]:
    paths = [*folder.glob("*.safetensors"), *(folder / file for file in filenames.DOCUMENTS)]
    states = {path.name: path.stat() for path in paths if path.is_file()}
    return frozenset((file, state.st_size, state.st_mtime_ns) for file, state in states.items())
