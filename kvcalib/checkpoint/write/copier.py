"""Fill a draft's folder. Its shards are linked, copied, patched or rewritten, several at once."""

import fcntl
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import BinaryIO

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.names import starts_with_any
from kvcalib.checkpoint.shards import patch_shard, shard_bytes

from .destination import Destination, as_output_error

_FICLONE = 0x40049409
_CHUNK_BYTES = 16 << 20
_COPIES_AT_ONCE = 4  # a GPU can get through the layers faster than one thread copies them


class Copier:
    """From `source` into `folder`, which is to take the `destination`'s place."""

    def __init__(self, source: Checkpoint, destination: Destination, folder: Path) -> None:
        self.source, self.destination, self.folder = source, destination, folder
        self._shared: dict[str, Future[str]] = {}  # which may be the source's own bytes
        self._to_patch: dict[str, Future[str]] = {}
        self._abandoned = Event()

    @contextmanager
    def copying_ahead(
        self, plan: Checkpoint, edited_prefixes: tuple[str, ...] = ()
    ) -> Iterator[None]:
        """Copy the shards that keep their layout, while the block works out the rest.

        Tensors under `edited_prefixes` are yet to be edited, so their shards are never linked.
        """
        alike, unchanged = reusable_shards(self.source, plan, edited_prefixes)
        with self._threads() as pool:
            with as_output_error(self.destination.name):
                for file, origin in alike.items():
                    if file in unchanged:
                        self._shared[file] = pool.submit(self._share, origin, self.folder / file)
                    else:
                        self._to_patch[file] = pool.submit(self.copy, origin, self.folder / file)
            yield

    def write_shards(self, edited: Checkpoint) -> Counter[str]:
        """Returns how many of the source's were copied, how many rewritten, and so on."""
        copied = {file: copy.result() for file, copy in (self._shared | self._to_patch).items()}
        alike, unchanged = reusable_shards(self.source, edited)
        assert self._shared.keys() <= unchanged.keys(), "the plan did not name an edited shard"
        patched = (self._to_patch.keys() & alike.keys()) - unchanged.keys()

        def write(file: str) -> str:
            target, tensors = self.folder / file, edited.shards[file]
            if file in self._shared:
                return copied[file]
            if file in patched:
                with _reopen(target) as stream:
                    patch_shard(stream, tensors)
                return "rewritten"
            target.unlink(missing_ok=True)  # a copy for an edit that turned out otherwise
            if file in unchanged:
                return self._share(unchanged[file], target)
            with self.create(target, tensors[0].origin) as stream:
                self._pour(shard_bytes(tensors, self.source.files), stream)
            return "rewritten" if tensors[0].origin else ""

        with self._threads() as pool:
            files = (file for file, tensors in edited.shards.items() if tensors)
            return Counter(filter(None, pool.map(write, files)))

    def copy(self, origin: str, target: Path) -> str:
        path = self.source.files.fetch([origin]) / origin
        with path.open("rb") as old, self.create(target, origin) as new:
            if reflink(old, new):
                return "reflinked"
            self._pour(iter(partial(old.read, _CHUNK_BYTES), b""), new)
            os.fsync(new)  # here, the wait for the disk is hidden behind the model too
        return "copied"

    def create(self, target: Path, origin: str | None) -> BinaryIO:
        """No more open than the source's file or, for a file that is new, than its config."""
        old = self.source.files.fetch(())
        like = origin if origin and (old / origin).exists() else filenames.CONFIG
        mode = (old / like).stat().st_mode & 0o666
        return open(target, "xb", opener=lambda path, flags: os.open(path, flags, mode))

    def _share(self, origin: str, target: Path) -> str:
        old = self.source.files.fetch([origin]) / origin
        if self.destination.links(old):
            with suppress(OSError):
                os.link(old.resolve(), target)  # the hub cache's snapshots are symbolic links
                return "kept" if self.destination.in_place else "hard-linked"
        return self.copy(origin, target)

    @contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """If the block fails or is interrupted, they need not reach the ends of their shards."""
        pool = ThreadPoolExecutor(_COPIES_AT_ONCE)
        try:
            yield pool
        except BaseException:
            self._abandoned.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _pour(self, chunks: Iterable[bytes], stream: BinaryIO) -> None:
        for chunk in chunks:
            if self._abandoned.is_set():
                raise CancelledError
            stream.write(chunk)


def reusable_shards(
    source: Checkpoint, edited: Checkpoint, edited_prefixes: tuple[str, ...] = ()
) -> tuple[dict[str, str], dict[str, str]]:
    """The shards that keep a source's layout, and those of them that also keep its bytes.

    Each comes with its name there. Tensors under `edited_prefixes` are yet to be edited.
    """
    alike = {
        file: origin
        for file, tensors in edited.shards.items()
        if tensors and (origin := tensors[0].origin)
        if tuple(replace(t, content=None) if t.content else t for t in tensors)
        == source.shards[origin]
    }
    is_edited = starts_with_any(edited_prefixes)
    unchanged = {
        file: origin
        for file, origin in alike.items()
        if not any(tensor.content or is_edited(tensor.name) for tensor in edited.shards[file])
    }
    return alike, unchanged


def companions(checkpoint: Checkpoint) -> list[str]:
    """The files to copy besides weights and configs."""
    files = (*checkpoint.other_files, *checkpoint.files.chat_templates())
    return [file for file in files if file != filenames.RECORD]


def _reopen(copy: Path) -> BinaryIO:
    """To write, though it has its source's permissions, which may be read-only."""
    mode = copy.stat().st_mode
    copy.chmod(mode | stat.S_IWUSR)
    stream = copy.open("r+b")
    copy.chmod(mode)
    return stream


def reflink(old: BinaryIO, new: BinaryIO) -> bool:
    """Copy without taking space, if the file system can."""
    with suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    return False
