"""Write an edited checkpoint, sharing the source's weight files where they are unchanged."""

import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.card import without_section
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.documents import write_document
from kvcalib.checkpoint.files import check_not_pointer, escaped
from kvcalib.checkpoint.record import weights_fingerprint, write_record
from kvcalib.checkpoint.shards import write_shard
from kvcalib.errors import CheckpointError
from kvcalib.findings import Code, Finding

from .destination import Destination, as_output_error
from .replaced import carry_late_files, carry_over, inventory
from .staging import remove_tree, staged, working_folder_in

_FICLONE = 0x40049409


@dataclass
class Draft:
    """A checkpoint that lacks only its record, and is not yet in its place.

    The caller sets `record`. Once it is in place, `findings` says what became of each file.
    """

    folder: Path
    record: Json | None = None
    findings: list[Finding] = field(default_factory=list)


@contextmanager
def writing(
    source: Checkpoint, edited: Checkpoint, destination: Destination, *, copy: bool
) -> Iterator[Draft]:
    """Yield `edited` as a draft that can be opened and run. The destination must be `reserved`.

    If the block completes, the draft gets its record and takes the destination's place.
    If it raises, nothing is written.
    """
    others = companions(edited)
    origins = [tensors[0].origin for tensors in edited.shards.values() if tensors]
    used = [*others, *filter(None, origins)]
    source.files.fetch(used)
    with staged(destination) as folder:
        _check_unchanged(source)
        outcomes = _write_shards(source, edited, folder, copy=copy)
        for file, document in edited.documents.items():
            write_document(folder / file, document)
        draft, others = Draft(folder), _with_card_cleared(source, others, folder)
        if destination.in_place:
            with _linked(destination.path, others, folder):
                yield draft
        else:
            _copy_companions(source, others, folder)
            yield draft
        assert draft.record is not None, "the caller must set the draft's record"
        if any(tensor.transform for tensor in edited.weights.values()):
            draft.record["weights_fingerprint"] = weights_fingerprint(open_checkpoint(folder))
        write_record(folder / filenames.RECORD, draft.record)
        known = inventory(destination.path)
        notes = [*carry_over(source, destination, folder), *_notes(source, used, destination)]
        _check_unchanged(source)
    with as_output_error(destination.name):
        carry_late_files(folder, destination.path, known)
    with suppress(OSError):  # now, before a shell that is still inside it saves anything there
        remove_tree(folder)
    draft.findings.append(_summary(outcomes, notes))


def companions(checkpoint: Checkpoint) -> list[str]:
    """The model's files other than weights and configs. Hidden ones, such as .env, are not its."""
    return [
        file
        for file in (*checkpoint.other_files, *checkpoint.files.chat_templates())
        if file == ".gitattributes" or not (file.startswith(".") or file == filenames.RECORD)
    ]


def _write_shards(
    source: Checkpoint, edited: Checkpoint, folder: Path, *, copy: bool
) -> Counter[str]:
    """Returns how many of the source's shards were linked, copied and rewritten."""
    old = source.files.fetch(())
    outcomes: Counter[str] = Counter()
    for file, tensors in edited.shards.items():
        if not tensors:
            continue
        origin = tensors[0].origin
        if origin and tensors == source.shards[origin]:
            outcomes[_share(old / origin, folder / file, copy=copy)] += 1
        else:
            with (folder / file).open("xb") as stream:
                write_shard(stream, tensors, source.files)
            outcomes["rewritten"] += bool(origin)
    return outcomes


def _copy_companions(source: Checkpoint, files: list[str], folder: Path) -> None:
    old = source.files.fetch(())
    for file in files:
        if file in filenames.COMPANIONS:
            start = source.files.read(file, 0, min(source.files.size(file), 64))
            check_not_pointer(source.files, file, start)
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(old / file, folder / file)


def _with_card_cleared(source: Checkpoint, files: list[str], folder: Path) -> list[str]:
    """An earlier run's section is about other scales. Returns the files still to be placed."""
    card = source.files.fetch(()) / filenames.CARD
    if filenames.CARD not in files or (rest := without_section(old := card.read_bytes())) == old:
        return files
    if rest:
        (folder / filenames.CARD).write_bytes(rest)
    return [file for file in files if file != filenames.CARD]


@contextmanager
def _linked(old: Path, files: list[str], folder: Path) -> Iterator[None]:
    """Symbolic links complete an in-place draft, until the files themselves are carried over."""
    entries = sorted({Path(file).parts[0] for file in files})
    entries = [entry for entry in entries if not (folder / entry).exists()]
    for entry in entries:
        (folder / entry).symlink_to(old / entry)
    yield
    for entry in entries:
        (folder / entry).unlink()


def _check_unchanged(source: Checkpoint) -> None:
    """Offsets that were read from one version of a shard give garbage in another."""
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


def _notes(source: Checkpoint, used: list[str], destination: Destination) -> Iterator[str]:
    if not destination.in_place:
        folders = (path for path in source.files.fetch(()).iterdir() if path.is_dir())
        entries = {*source.shards, *source.other_files}
        entries |= {f"{path.name}/" for path in folders if path != destination.path}
        entries -= {*source.listed, *used, filenames.RECORD, f"{filenames.CHAT_TEMPLATES}/"}
        if left_out := sorted(entry for entry in entries if not entry.startswith(".")):
            yield f"Left out: {', '.join(left_out)}."
    if source.files.caveat:
        yield source.files.caveat
    if working_folder_in(destination.path):
        yield 'The working folder was replaced: in a shell, run `cd "$PWD"`.'


def _summary(outcomes: Counter[str], notes: list[str]) -> Finding:
    counts = ", ".join(f"{count} {how}" for how, count in (+outcomes).items())
    message = escaped(" ".join([f"Weight files: {counts}.", *notes]))
    fix = "A hard link shares its bytes with the source: use --copy before editing either."
    return Code.WEIGHT_FILES.finding(message, fix if outcomes["hard-linked"] else "")
