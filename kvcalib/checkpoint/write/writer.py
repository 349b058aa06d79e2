"""Put an edited checkpoint on disk, sharing the source's weight files where they are unchanged."""

import fcntl
import filecmp
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.documents import write_document
from kvcalib.checkpoint.shards import write_shard
from kvcalib.checkpoint.source.folder import check_not_pointer
from kvcalib.errors import CheckpointError
from kvcalib.findings import Code, Finding

from .replaced import checkpoint_files
from .staging import Destination, staged, working_folder_in

_FICLONE = 0x40049409


def write_checkpoint(
    source: Checkpoint,
    edited: Checkpoint,
    record: Json,
    destination: Destination,
    *,
    copy: bool,
    approve: Callable[[Path], Json] = lambda folder: {},
) -> list[Finding]:
    """Write `edited` into the reserved destination, and say what became of the source's files.

    `approve` sees the folder before it takes its place. It may raise, or add to the record.
    """
    others = [] if destination.in_place else companions(edited)
    origins = {file: tensors[0].origin for file, tensors in edited.shards.items() if tensors}
    old = source.files.fetch([*others, *filter(None, origins.values())])
    outcomes: Counter[str] = Counter()
    with staged(destination) as new:
        _check_unchanged(source)
        for file, origin in origins.items():
            if origin and edited.shards[file] == source.shards[origin]:
                outcomes[_share(old / origin, new / file, copy=copy)] += 1
                continue
            with (new / file).open("xb") as stream:
                write_shard(stream, edited.shards[file], source.files)
            outcomes["rewritten"] += bool(origin)
        for file, document in edited.documents.items():
            write_document(new / file, document)
        for file in others:
            if file in filenames.COMPANIONS:
                start = source.files.read(file, 0, min(source.files.size(file), 64))
                check_not_pointer(source.files, file, start)
            (new / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(old / file, new / file)
        write_document(new / filenames.RECORD, record | approve(new))
        replaced = _take_over(source, destination, new)
        _check_unchanged(source)
        notes = [*replaced, *_notes(source, {*others, *origins.values()}, destination)]
    counts = ", ".join(f"{count} {how}" for how, count in (+outcomes).items())
    fix = "A hard link shares its bytes with the source: use --copy before editing either."
    message = " ".join([f"Weight files: {counts}.", *notes])
    return [Code.WEIGHT_FILES.finding(message, fix if outcomes["hard-linked"] else "")]


def companions(checkpoint: Checkpoint) -> list[str]:
    """What a new folder copies. Hidden files are the folder's, not the model's: .git, .env."""
    folder = checkpoint.files.fetch(())
    templates = sorted(folder.glob(f"{filenames.CHAT_TEMPLATES}/*.jinja"))
    return [
        file
        for file in (*checkpoint.other_files, *(str(t.relative_to(folder)) for t in templates))
        if file == ".gitattributes" or not (file.startswith(".") or file == filenames.RECORD)
    ]


def _check_unchanged(source: Checkpoint) -> None:
    """Byte ranges that were read from one version of a shard would cut another into garbage."""
    if changed := source.files.changed():
        raise CheckpointError(
            f"{source.name}/{changed[0]} changed during this run. Nothing was written.",
            "Run it again when nothing else is writing that folder.",
        )


def _share(source: Path, target: Path, *, copy: bool) -> str:
    source = source.resolve()  # the hub cache's snapshots are symbolic links
    if not copy:
        with suppress(OSError), source.open("rb") as old, target.open("xb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return "reflinked"
        target.unlink(missing_ok=True)
        with suppress(OSError):
            os.link(source, target)
            return "hard-linked"
    shutil.copyfile(source, target)
    return "copied"


def _take_over(source: Checkpoint, destination: Destination, new: Path) -> list[str]:
    """Carry into `new` all but the old checkpoint's files, and say what was removed and kept."""
    old = destination.path
    if not old.is_dir() or not (destination.in_place or destination.force):
        return []
    if destination.in_place:
        removed = {old / file for file in (*source.documents, *source.shards, filenames.RECORD)}
        for entry in old.iterdir():
            if (twin := new / entry.name).exists() and entry.exists() and twin.stat().st_nlink == 1:
                shutil.copymode(entry, twin)
    else:
        removed = checkpoint_files(old) - destination.data
    kept = [
        name
        for entry in sorted(old.iterdir())
        if (name := _carry(entry, new / entry.name, removed))
    ]
    if destination.in_place:
        return []
    lists = {"Removed": sorted(str(path.relative_to(old)) for path in removed), "Kept": kept}
    return [
        f"{verb} from the replaced folder: {', '.join(names)}."
        for verb, names in lists.items()
        if names
    ]


def _carry(old: Path, new: Path, removed: set[Path]) -> str | None:
    """By hard link, so that a log that is still open goes on. Returns the entry's new name."""
    is_folder = old.is_dir() and not old.is_symlink()
    entries = sorted(old.iterdir()) if is_folder else []
    if old in removed or (entries and removed.issuperset(entries)):
        return None
    if old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False):
        return None
    while os.path.lexists(new) and not (is_folder and new.name == filenames.CHAT_TEMPLATES):
        new = new.with_name(f"{new.name}.old")
    if old.is_symlink():
        new.symlink_to(old.readlink())
    elif is_folder:
        new.mkdir(exist_ok=True)
        for entry in entries:
            _carry(entry, new / entry.name, removed)
        shutil.copystat(old, new)
    else:
        try:
            os.link(old, new)
        except PermissionError:  # another user's file, or a file system without hard links
            shutil.copy2(old, new)
    return old.name if new.name == old.name else f"{old.name} (now {new.name})"


def _notes(source: Checkpoint, used: set[str | None], destination: Destination) -> Iterator[str]:
    if not destination.in_place:
        folders = (path for path in source.files.fetch(()).iterdir() if path.is_dir())
        entries = {*source.shards, *source.other_files}
        entries |= {f"{path.name}/" for path in folders if path != destination.path}
        entries -= {*source.listed, *used, filenames.RECORD, f"{filenames.CHAT_TEMPLATES}/"}
        if left_out := sorted(entry for entry in entries if not entry.startswith(".")):
            yield f"Left out: {', '.join(left_out)}."
    if source.files.offline:
        yield "The hub was not reached, so the output has only the files that were cached."
    if working_folder_in(destination.path):
        yield 'The working folder was replaced: in a shell, run `cd "$PWD"`.'
