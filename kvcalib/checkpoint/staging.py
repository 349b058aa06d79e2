"""All or nothing: fill a sibling folder, then put it in place with one rename."""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import OptionError, OutputError
from . import filenames
from .files import Files, Folder

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class Destination:
    """`name` is the folder as the user gave it; `path` is absolute, with links resolved."""

    name: str
    path: Path
    in_place: bool
    force: bool

    @property
    def stage(self) -> Path:
        return self.path.with_name(f".{self.path.name}.kvcalib-stage")


def choose_destination(
    source: Files, output: str | Path | None, *, in_place: bool, force: bool
) -> Destination:
    """Refuse whatever would lose data, before any work is done."""
    if in_place == (output is not None):
        raise OptionError("Give either an output folder or --in-place.", "Add -o DIR, or drop one.")
    folder = source.fetch(()).resolve()
    if in_place:
        if not isinstance(source, Folder) or folder.parent.parent.name.startswith("models--"):
            raise OutputError(
                f"{source.name} is in the hub cache, which is never changed.", "Use -o."
            )
        return Destination(source.name, folder, in_place=True, force=True)
    path = Path(str(output)).resolve()
    if path == folder:
        raise OutputError(f"{output} is the input.", "Choose another folder, or use --in-place.")
    if path in folder.parents:
        raise OutputError(f"{output} contains the input.", "Choose another folder.")
    destination = Destination(str(output), path, in_place=False, force=force)
    with _explained(destination):
        _check_replaceable(destination)
        if path.is_dir() and any(path in file.resolve().parents for file in folder.iterdir()):
            raise OutputError(f"The input links to files in {output}.", "Choose another folder.")
    return destination


@contextmanager
def reserved(destination: Destination) -> Iterator[None]:
    """Hold the destination against other runs, with an empty stage beside it.

    The lock is on the stage itself and dies with the process, so an unlocked stage is the
    leftover of a killed run. Whatever the stage holds on exit is removed.
    """
    stage = destination.stage
    with _explained(destination):
        stage.mkdir(parents=True, exist_ok=True)
        lock = os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with _explained(destination):
            _lock(lock, destination)
        try:
            with _explained(destination):
                for leftover in stage.iterdir():
                    shutil.rmtree(leftover)
                if _occupied(destination.path):
                    _probe_exchange(stage)
            yield
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    finally:
        os.close(lock)


@contextmanager
def staged(destination: Destination) -> Iterator[Path]:
    """Yield an empty folder, which replaces the reserved destination if the block completes."""
    folder = destination.stage / "new"
    with _explained(destination):
        folder.mkdir()
        yield folder
        _check_replaceable(destination)
        if destination.path.exists():
            shutil.copymode(destination.path, folder)
        sync(folder)
        inside = Path.cwd() == destination.path
        if _occupied(destination.path):
            _exchange(folder, destination.path)
        else:
            folder.rename(destination.path)
        sync(destination.path.parent)
        if inside:  # otherwise "." would still be the old folder, about to be removed
            os.chdir(destination.path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, destination: Destination) -> None:
    busy = OutputError(f"Another run is writing {destination.name}.", "Wait for it to end.")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise busy from None
    if not os.path.samestat(os.fstat(descriptor), destination.stage.stat()):
        raise busy  # the run that held this stage removed it, and a third has made another


def _occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _check_replaceable(destination: Destination) -> None:
    path = destination.path
    if not _occupied(path):
        return
    if not destination.force:
        raise OutputError(
            f"{destination.name} already exists.", "Choose another folder, or use --force."
        )
    if not (path / filenames.CONFIG).is_file() or not any(path.glob("*.safetensors")):
        raise OutputError(
            f"{destination.name} is not a checkpoint, so --force will not replace it.",
            "Choose another folder, or remove this one yourself.",
        )


def _exchange(one: Path, other: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _probe_exchange(stage: Path) -> None:
    one, other = stage / "one", stage / "other"
    one.mkdir()
    other.mkdir()
    try:
        _exchange(one, other)
    except OSError as error:
        raise OutputError(
            f"This file system cannot exchange two folders in one step ({error.strerror}).",
            "Write a new folder with -o.",
        ) from error


@contextmanager
def _explained(destination: Destination) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {destination.name}: {error.strerror or error}.",
            "Check the path, its permissions and the free space.",
        ) from error
