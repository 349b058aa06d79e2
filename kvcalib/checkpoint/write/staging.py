"""All or nothing: fill a sibling folder, then put it in place with one rename."""

import ctypes
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvcalib.checkpoint.source.folder import Files
from kvcalib.errors import OptionError, OutputError

from . import guards

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# overlayfs answers EXDEV for a folder that came with a container's image.
_NO_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)


@dataclass(frozen=True)
class Destination:
    """`name` is the folder as the user gave it; `path` is absolute, with links resolved.

    `data` holds the paths of the run's own data, which is never removed, whatever its name.
    """

    name: str
    path: Path
    in_place: bool
    force: bool
    data: frozenset[Path] = frozenset()

    @property
    def stage(self) -> Path:
        return self.path.with_name(f".{self.path.name}.kvcalib-stage")


def choose_destination(
    source: Files,
    output: str | Path | None,
    *,
    in_place: bool,
    force: bool,
    donor: Files | None = None,
    data: Sequence[str] = (),
) -> Destination:
    """Refuse whatever would lose data, before any work is done. `donor` is a second input."""
    if in_place == (output is not None):
        raise OptionError("Give either an output folder or --in-place.", "Add -o DIR, or drop one.")
    name = source.name if in_place else str(output)
    if not name or "\0" in name:
        raise OptionError(f"The output is {name!r}.", "Give a folder's name.")
    with explained(name):
        folder, other = (files.fetch(()).resolve() for files in (source, donor or source))
        path = folder if in_place else Path(os.path.realpath(name))
        guards.check_outside_hub_cache(name, path)
        if not in_place:
            for given in {folder, other}:
                guards.check_apart(name, path, given)
            guards.check_replaceable(name, path, force=force)
        elif other != folder:
            guards.check_not_linked(name, path, other)
        guards.check_movable(name, path)
    data_paths = frozenset(Path(os.path.realpath(source)) for source in data)
    return Destination(name, path, in_place, force, data_paths)


@contextmanager
def reserved(destination: Destination) -> Iterator[None]:
    """Hold the destination against other runs, with an empty stage beside it.

    The lock is on the stage itself and dies with the process, so an unlocked stage is the
    leftover of a killed run. Whatever the stage holds on exit is removed.
    """
    stage = destination.stage
    with ExitStack() as cleanup:
        with explained(destination.name):
            cleanup.callback(_remove_empty, [p for p in stage.parents if not p.exists()])
            stage.mkdir(parents=True, exist_ok=True)
            _lock(destination, cleanup)
            cleanup.callback(_remove_stage, stage)
            _empty(stage)
            if guards.is_occupied(destination.path):
                _probe_exchange(stage)
        yield


@contextmanager
def staged(destination: Destination) -> Iterator[Path]:
    """Yield an empty folder, which replaces the reserved destination if the block completes."""
    # A network file system may lock for one machine only. Runs still never share a folder.
    folder, path = destination.stage / uuid.uuid4().hex, destination.path
    with explained(destination.name):
        folder.mkdir()
        yield folder
        if not destination.in_place:
            guards.check_replaceable(destination.name, path, force=destination.force)
        if path.exists():
            shutil.copymode(path, folder)
        _sync_tree(folder)
        inside = working_folder_in(path)
        if guards.is_occupied(path):
            _exchange(folder, path)
        else:
            folder.rename(path)
        if inside:  # otherwise "." would still be the old folder, about to be removed
            os.chdir(inside if inside.is_dir() else path)
        _sync(path.parent)


def working_folder_in(path: Path) -> Path | None:
    with suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(path):
            return Path.cwd()
    return None


@contextmanager
def explained(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise OutputError(
            f"Cannot write {output}: {error.strerror or error}{where}.",
            "Check the path, its permissions and the free space.",
        ) from error


def _lock(destination: Destination, cleanup: ExitStack) -> None:
    # The run that held the stage may remove it at any moment, and a third may make another.
    with suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(destination.stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), destination.stage.stat()):
            return
    raise OutputError(f"Another run is writing {destination.name}.", "Wait for it to end.")


def _empty(stage: Path) -> None:
    for folder, _, _ in os.walk(stage):
        if not os.access(folder, os.W_OK):
            Path(folder).chmod(0o700)
    for entry in stage.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _remove_stage(stage: Path) -> None:
    with suppress(OSError):  # the next run clears what is left
        _empty(stage)
        stage.rmdir()


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _sync_tree(root: Path) -> None:
    for folder, _, files in os.walk(root):
        for path in (Path(folder, file) for file in files):
            if not path.is_symlink() and path.is_file() and path.stat().st_nlink == 1:
                _sync(path)
        _sync(Path(folder))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _probe_exchange(stage: Path) -> None:
    one, other = stage / "one", stage / "other"
    one.mkdir()
    other.mkdir()
    _exchange(one, other)


def _exchange(one: Path, other: Path) -> None:
    failure = _renameat2(one, other)
    if failure in _NO_EXCHANGE:
        raise OutputError(
            f"This file system cannot exchange two folders in one step ({os.strerror(failure)}).",
            "Write a new folder with -o.",
        )
    if failure:
        raise OSError(failure, os.strerror(failure))


def _renameat2(one: Path, other: Path) -> int:
    """The error number, or 0."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return errno.ENOSYS
    failed = call(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)
    return ctypes.get_errno() if failed else 0
