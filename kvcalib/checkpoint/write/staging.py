"""All or nothing: fill a sibling folder, then put it in place with one rename."""

import ctypes
import errno
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvcalib.errors import OutputError

from .destination import Destination, as_output_error, check_replaceable, is_occupied

_OUR_FOLDER = re.compile(r"[0-9a-f]{32}")
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# overlayfs answers EXDEV for a folder that came with a container's image.
_NO_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)


@contextmanager
def reserved(destination: Destination) -> Iterator[None]:
    """Hold the destination against other runs, with an empty stage beside it.

    The lock is on the stage itself and dies with the process, so an unlocked stage is the
    leftover of a killed run. The folders that runs made in it are removed, and nothing else.
    """
    stage = destination.stage
    with ExitStack() as cleanup:
        with as_output_error(destination.name):
            cleanup.callback(_remove_empty, [p for p in stage.parents if not p.exists()])
            stage.mkdir(parents=True, exist_ok=True)
            _lock(destination, cleanup)
            cleanup.callback(_remove_stage, stage)
            _empty(stage)
            if is_occupied(destination.path):
                _exchange(new_folder(stage), new_folder(stage))  # fail before any work
        yield


def put_in_place(folder: Path, destination: Destination) -> None:
    """Swap in a folder of the stage. The folder that it replaces, if any, then lies at `folder`."""
    path = destination.path
    if not destination.in_place:
        check_replaceable(destination.name, path, force=destination.force)
    if path.exists():
        shutil.copymode(path, folder)
    _sync_tree(folder)
    _swap(folder, path)
    _sync(path.parent)


def _swap(folder: Path, path: Path) -> None:
    """The only place where kvcalib changes the working folder, and only to keep its path valid.

    A process inside the old folder would move with it to the stage, which is then removed. Every
    relative path, the caller's too, would fail from then on.
    """
    working_folder = working_folder_in(path)
    if is_occupied(path):
        _exchange(folder, path)
    else:
        folder.rename(path)
    if working_folder:
        os.chdir(working_folder if working_folder.is_dir() else path)


def working_folder_in(path: Path) -> Path | None:
    with suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(path):
            return Path.cwd()
    return None


def _lock(destination: Destination, cleanup: ExitStack) -> None:
    # The run that held the stage may remove it at any moment, and a third may make another.
    with suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(destination.stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), destination.stage.stat()):
            return
    raise OutputError(f"Another run is writing {destination.name}.", "Wait for it to end.")


def new_folder(stage: Path, mode: int = 0o700) -> Path:
    """A lock on a network file system may hold on one machine only, so each run has its own."""
    folder = stage / uuid.uuid4().hex
    folder.mkdir(mode & 0o777)
    return folder


def remove_tree(root: Path) -> None:
    for folder, _, _ in os.walk(root):
        if not os.access(folder, os.W_OK):
            Path(folder).chmod(0o700)
    shutil.rmtree(root)


def _empty(stage: Path) -> None:
    for entry in stage.iterdir():
        if _OUR_FOLDER.fullmatch(entry.name):
            remove_tree(entry)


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
