"""Put an edited checkpoint on disk, sharing the source's weight files where they are unchanged."""

import fcntl
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..report.findings import Finding
from . import filenames
from .contents import Checkpoint, Json
from .shards import write_shard
from .staging import Destination, staged, sync

_FICLONE = 0x40049409
_TEMPLATE_FOLDER = "additional_chat_templates"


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
    others = [file for file in edited.other_files if file != filenames.RECORD]
    origins = {file: tensors[0].origin for file, tensors in edited.shards.items() if tensors}
    old = source.files.fetch([*others, *filter(None, origins.values())])
    outcomes: Counter[str] = Counter()
    with staged(destination) as new:
        for file, origin in origins.items():
            if origin and edited.shards[file] == source.shards[origin]:
                outcomes[_share(old / origin, new / file, copy=copy)] += 1
                continue
            with (new / file).open("xb") as stream:
                write_shard(stream, edited.shards[file], source.files)
            outcomes["rewritten"] += bool(origin)
        for file, document in edited.documents.items():
            _write_json(new / file, document)
        if destination.in_place:
            _keep_the_rest(old, new, {*source.documents, *source.shards, filenames.RECORD})
        else:
            for file in others:
                shutil.copyfile(old / file, new / file)
            if (old / _TEMPLATE_FOLDER).is_dir():
                shutil.copytree(old / _TEMPLATE_FOLDER, new / _TEMPLATE_FOLDER)
        _write_json(new / filenames.RECORD, record | approve(new))
        for path in new.iterdir():
            if not path.is_symlink():
                sync(path)
    left_out = [] if destination.in_place else _left_out(source, edited, origins)
    return [_summary(+outcomes, left_out)]


def _write_json(path: Path, document: Json) -> None:
    with path.open("x", encoding="utf-8") as stream:
        stream.write(json.dumps(document, indent=2, ensure_ascii=False) + "\n")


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


def _keep_the_rest(old: Path, new: Path, replaced: set[str]) -> None:
    """In place, the new folder takes over every other entry, subfolders included."""
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, names: replaced if Path(folder) == old else (),
        copy_function=os.link,
        dirs_exist_ok=True,
    )


def _left_out(source: Checkpoint, edited: Checkpoint, origins: dict[str, str | None]) -> list[str]:
    unlisted = set(source.shards) - set(source.listed) - set(origins.values())
    return sorted(unlisted | (set(source.other_files) - set(edited.other_files)))


def _summary(outcomes: Counter[str], left_out: list[str]) -> Finding:
    message = f"Weight files: {', '.join(f'{n} {how}' for how, n in outcomes.items())}."
    if left_out:
        message += f" Left out, as the index does not list them: {', '.join(left_out)}."
    linked = "hard-linked" in outcomes
    fix = "A hard link shares its bytes with the source: use --copy before editing either."
    return Finding("weight-files", "info", message, fix if linked else "")
