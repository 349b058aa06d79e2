"""Write an edited checkpoint beside its destination, where it is checked before it moves in."""

import fcntl
import json
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import BinaryIO

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.card import with_section, without_section
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.documents import encode_document
from kvcalib.checkpoint.files import check_not_pointer, escaped
from kvcalib.checkpoint.names import starts_with_any
from kvcalib.checkpoint.record import encode_record, fingerprints
from kvcalib.checkpoint.shards import patch_shard, write_shard
from kvcalib.errors import CheckpointError, OutputError
from kvcalib.findings import Code, Finding

from .destination import Destination, as_output_error
from .replaced import carry_late_files, carry_over, inventory, kept_entries
from .staging import new_folder, put_in_place, remove_tree, working_folder_in

_FICLONE = 0x40049409
_CHUNK_BYTES = 16 << 20
_COPIES_AT_ONCE = 4  # a GPU can get through the layers faster than one thread copies them


class Draft:
    """An output in the stage of a `reserved` destination. Without `put_in_place`, it is dropped."""

    def __init__(self, source: Checkpoint, destination: Destination) -> None:
        self.source, self.destination = source, destination
        self._shared: dict[str, Future[str]] = {}  # which may be the source's own bytes
        self._to_patch: dict[str, Future[str]] = {}
        self._abandoned = Event()
        self._outcomes: Counter[str] = Counter()
        self._used: list[str] = []
        self._stand_ins: list[Path] = []
        self._fingerprints: Json = {}

    @cached_property
    def folder(self) -> Path:
        """As private as the source's."""
        return new_folder(self.destination.stage, self._old.stat().st_mode | 0o700)

    def new_scratch(self) -> Path:
        """A folder for data that would not fit in memory. It goes when the run ends."""
        with as_output_error(self.destination.name):
            return new_folder(self.destination.stage)

    @property
    def _old(self) -> Path:
        return self.source.files.fetch(())

    @contextmanager
    def copying(self, plan: Checkpoint, edited_prefixes: tuple[str, ...] = ()) -> Iterator[None]:
        """Copy the shards that keep their layout, while the block works out the rest.

        Tensors under `edited_prefixes` are yet to be edited, so their shards are never linked.
        """
        pool = ThreadPoolExecutor(_COPIES_AT_ONCE)
        unchanged = _unchanged_shards(self.source, plan, edited_prefixes)
        try:
            with as_output_error(self.destination.name):
                for file, origin in _shards_laid_out_alike(self.source, plan).items():
                    if file in unchanged:
                        self._shared[file] = pool.submit(self._share, origin, self.folder / file)
                    else:
                        self._to_patch[file] = pool.submit(self._copy, origin, self.folder / file)
            yield
        finally:
            self._abandoned.set()
            pool.shutdown(cancel_futures=True)

    def write(self, edited: Checkpoint, record: Json) -> Checkpoint:
        """Returns what was written. It has the destination's name, and can be checked and run."""
        others = [] if self.destination.in_place else _companions(edited)
        origins = [tensors[0].origin for tensors in edited.shards.values() if tensors]
        self._used = [*others, *filter(None, origins)]
        self.source.files.fetch(self._used)
        with as_output_error(self.destination.name):
            self._check_source_unchanged()
            self._write_shards(edited)
            for file, document in edited.documents.items():
                self._save(file, encode_document(document))
            for file in others:
                self._copy_companion(file)
            self._check_source_unchanged()
            # What the replaced folder keeps bears on the check. It is carried over last.
            for entry in kept_entries(self.source, self.destination, self.folder):
                (self.folder / entry.name).symlink_to(entry)
                self._stand_ins.append(self.folder / entry.name)
            self._fingerprints = fingerprints(open_checkpoint(self.folder))
            self._save_record(record)
        return replace(open_checkpoint(self.folder), name=self.destination.name)

    def put_in_place(self, record: Json, card_section: str | None = None) -> Finding:
        """With its final record and card, in one step. Says what became of each file."""
        source, destination = self.source, self.destination
        with as_output_error(destination.name):
            for link in self._stand_ins:
                link.unlink()
            self._save_record(record)
            self._save_card(card_section)
            known = inventory(destination.path)
            notes = [*carry_over(source, destination, self.folder), *self._notes()]
            self._check_source_unchanged()
            put_in_place(self.folder, destination)
            carry_late_files(self.folder, destination.path, known)
        with suppress(OSError):  # now, before a shell that is still inside it saves anything there
            remove_tree(self.folder)
        counts = ", ".join(f"{count} {how}" for how, count in (+self._outcomes).items())
        message = escaped(" ".join([f"Weight files: {counts}.", *notes]))
        fix = "A hard link shares its bytes with the source: editing either file edits both."
        return Code.WEIGHT_FILES.finding(message, fix if self._outcomes["hard-linked"] else "")

    def _write_shards(self, edited: Checkpoint) -> None:
        copied = {file: copy.result() for file, copy in (self._shared | self._to_patch).items()}
        alike, unchanged = (
            shards(self.source, edited) for shards in (_shards_laid_out_alike, _unchanged_shards)
        )
        assert self._shared.keys() <= unchanged.keys(), "the plan did not name an edited shard"
        for file, tensors in edited.shards.items():
            target = self.folder / file
            if file in self._shared:
                self._outcomes[copied[file]] += 1
            elif file in self._to_patch and file in alike and file not in unchanged:
                with _reopen(target) as stream:
                    patch_shard(stream, tensors)
                self._outcomes["rewritten"] += 1
            elif tensors:
                target.unlink(missing_ok=True)  # a copy for an edit that turned out otherwise
                if file in unchanged:
                    self._outcomes[self._share(unchanged[file], target)] += 1
                else:
                    with self._create(target, tensors[0].origin) as stream:
                        write_shard(stream, tensors, self.source.files)
                    self._outcomes["rewritten"] += bool(tensors[0].origin)

    def _share(self, origin: str, target: Path) -> str:
        old = self.source.files.fetch([origin]) / origin
        if self.destination.links(old):
            with suppress(OSError):
                os.link(old.resolve(), target)  # the hub cache's snapshots are symbolic links
                return "kept" if self.destination.in_place else "hard-linked"
        return self._copy(origin, target)

    def _copy(self, origin: str, target: Path) -> str:
        """In chunks, so that an interrupted run need not wait for the end of a shard."""
        with (self._old / origin).open("rb") as old, self._create(target, origin) as new:
            if _reflink(old, new):
                return "reflinked"
            while not self._abandoned.is_set() and (chunk := old.read(_CHUNK_BYTES)):
                new.write(chunk)
            os.fsync(new)  # here, the wait for the disk is hidden behind the model too
        return "copied"

    def _copy_companion(self, file: str) -> None:
        files = self.source.files
        if file in filenames.COMPANIONS:
            check_not_pointer(files, file, files.read(file, 0, min(files.size(file), 64)))
        (self.folder / file).parent.mkdir(exist_ok=True)
        self._copy(file, self.folder / file)

    def _save_card(self, section: str | None) -> None:
        """An earlier run's section is about other scales."""
        is_ours = self.destination.in_place or filenames.CARD in self._used
        path = self._old / filenames.CARD
        old = path.read_bytes() if is_ours and path.exists() else b""
        if (new := with_section(old, section) if section else without_section(old)) != old:
            self._save(filenames.CARD, new)

    def _save_record(self, record: Json) -> None:
        self._save(filenames.RECORD, encode_record(record | self._fingerprints))

    def _save(self, file: str, content: bytes) -> None:
        (self.folder / file).unlink(missing_ok=True)
        if content:
            with self._create(self.folder / file, file) as stream:
                stream.write(content)

    def _create(self, target: Path, origin: str | None) -> BinaryIO:
        """No more open than the source's file or, for a file that is new, than its config."""
        like = origin if origin and (self._old / origin).exists() else filenames.CONFIG
        mode = (self._old / like).stat().st_mode & 0o666
        return open(target, "xb", opener=lambda path, flags: os.open(path, flags, mode))

    def _check_source_unchanged(self) -> None:
        """Offsets that were read from one version of a shard give garbage in another."""
        if changed := self.source.files.changed():
            raise CheckpointError(
                f"{self.source.name}/{changed[0]} changed during this run. Nothing was written.",
                "Run it again when nothing else is writing that folder.",
            )

    def _notes(self) -> Iterator[str]:
        source, destination = self.source, self.destination
        if not destination.in_place:
            folders = (path for path in self._old.iterdir() if path.is_dir())
            entries = {*source.shards, *source.other_files}
            entries |= {f"{path.name}/" for path in folders if path != destination.path}
            entries -= {*source.listed, *self._used, filenames.RECORD}
            entries -= {f"{filenames.CHAT_TEMPLATES}/"}
            if left_out := sorted(entry for entry in entries if not entry.startswith(".")):
                yield f"Left out: {', '.join(left_out)}."
        if source.files.caveat:
            yield source.files.caveat
        if working_folder_in(destination.path):
            yield 'The working folder was replaced: in a shell, run `cd "$PWD"`.'


def _shards_laid_out_alike(source: Checkpoint, edited: Checkpoint) -> dict[str, str]:
    """Each shard that differs from one of the source's in values at most, and its name there."""
    return {
        file: origin
        for file, tensors in edited.shards.items()
        if tensors and (origin := tensors[0].origin)
        if tuple(replace(t, content=None) if t.content else t for t in tensors)
        == source.shards[origin]
    }


def _unchanged_shards(
    source: Checkpoint, edited: Checkpoint, edited_prefixes: tuple[str, ...] = ()
) -> dict[str, str]:
    """Those that are the source's byte for byte, and will stay so."""
    is_edited = starts_with_any(edited_prefixes)
    return {
        file: origin
        for file, origin in _shards_laid_out_alike(source, edited).items()
        if not any(tensor.content or is_edited(tensor.name) for tensor in edited.shards[file])
    }


def _companions(checkpoint: Checkpoint) -> list[str]:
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


def _reflink(old: BinaryIO, new: BinaryIO) -> bool:
    """Copy without taking space, if the file system can."""
    with suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    return False


def check_space(
    source: Checkpoint,
    edited: Checkpoint,
    destination: Destination,
    edited_prefixes: tuple[str, ...] = (),
    scratch_bytes: int = 0,
) -> int:
    """Returns the bytes to write, but for headers and kvcalib.json, of a few kilobytes each."""
    folder, unchanged = source.files.fetch(()), _unchanged_shards(source, edited, edited_prefixes)
    sizes = {file: sum(t.end - t.start for t in tensors) for file, tensors in edited.shards.items()}
    rest = sum(len(json.dumps(document, indent=2)) for document in edited.documents.values())
    rest += scratch_bytes + sum(size for file, size in sizes.items() if file not in unchanged)
    with as_output_error(destination.name):
        if not destination.in_place:
            rest += sum(map(source.files.size, _companions(edited)))
        place = _nearest(destination.stage)
        free, device = shutil.disk_usage(place).free, place.stat().st_dev
        needed = rest + sum(
            sizes[file]
            for file, origin in unchanged.items()
            if not destination.links(folder / origin)
            or _nearest(folder / origin).stat().st_dev != device
        )
        if rest <= free < needed and _has_reflinks(folder / filenames.CONFIG, place):
            return rest
    if needed > free:
        raise OutputError(
            f"{destination.name} needs {needed:,} bytes, and its file system has {free:,} free.",
            "Free some space. On the source's file system, --link shares the unchanged weights.",
        )
    return needed


def _has_reflinks(file: Path, folder: Path) -> bool:
    with file.open("rb") as old, tempfile.TemporaryFile(dir=folder) as new:
        return _reflink(old, new)


def _nearest(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())
