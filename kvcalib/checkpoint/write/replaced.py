"""What becomes of the folder that `--force` or `--in-place` replaces.

Only the files that are known to be the old checkpoint's are dropped. The rest is carried over.
"""

import filecmp
import json
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.card import without_section
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.documents import remote_code
from kvcalib.checkpoint.files import Folder
from kvcalib.errors import CheckpointError

from .destination import Destination

_NO_FILE = (FileNotFoundError, IsADirectoryError)
_NUMBERED_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def carry_over(source: Checkpoint, destination: Destination, new: Path) -> list[str]:
    """Link into `new` all but the old checkpoint's files, and say what was removed and kept."""
    old = destination.path
    if not _is_replaced(destination):
        return []
    if destination.in_place:
        _copy_modes(old, new)
    removed, set_aside = _outdated(source, destination, new)
    kept = []
    for entry in sorted(old.iterdir()):
        name = _carry(entry, new / (entry.name + ".old" * (entry in set_aside)), removed)
        if name and (name != entry.name or not destination.in_place):
            kept.append(name)
    gone = [] if destination.in_place else sorted(str(path.relative_to(old)) for path in removed)
    return [
        f"{verb} from the replaced folder: {', '.join(names)}."
        for verb, names in {"Removed": gone, "Kept": kept}.items()
        if names
    ]


def kept_entries(source: Checkpoint, destination: Destination, new: Path) -> list[Path]:
    """The entries that `carry_over` will keep under their own names."""
    if not _is_replaced(destination):
        return []
    dropped = set.union(*_outdated(source, destination, new))
    entries = (entry for entry in sorted(destination.path.iterdir()) if entry not in dropped)
    return [entry for entry in entries if entry.exists() and not (new / entry.name).exists()]


def inventory(folder: Path) -> set[tuple[Path, int]]:
    """Each file and link under a folder, with its inode."""
    found = set()
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            with suppress(FileNotFoundError):
                if not stat.S_ISDIR((state := path.lstat()).st_mode):
                    found.add((path.relative_to(folder), state.st_ino))
    return found


def carry_late_files(old: Path, new: Path, known: set[tuple[Path, int]]) -> None:
    """After the exchange, keep what another program saved in `old` since the inventory `known`."""
    for file, _ in inventory(old) - known:
        (new / file).parent.mkdir(parents=True, exist_ok=True)
        _carry(old / file, new / file, set())


def _is_replaced(destination: Destination) -> bool:
    return destination.path.is_dir() and (destination.in_place or destination.force)


def _outdated(
    source: Checkpoint, destination: Destination, new: Path
) -> tuple[set[Path], set[Path]]:
    """The files to remove, and those to keep under a name that no loader reads."""
    old = destination.path
    removed, set_aside = (
        _outdated_in_place(source, old, new) if destination.in_place else _outdated_by_force(old)
    )
    removed |= _outdated_card(old / filenames.CARD, new / filenames.CARD)
    return removed - destination.data, set_aside


def _outdated_in_place(source: Checkpoint, old: Path, new: Path) -> tuple[set[Path], set[Path]]:
    """A file of scales that the index omits may be a backup. It would contradict the new scales."""
    unlisted = set(source.shards) - {*source.listed, filenames.SCALE_SHARD}
    backups = {file for file in unlisted if not (new / file).exists()}
    ours = {*source.documents, *source.shards, filenames.RECORD}
    return {old / file for file in ours - backups}, {old / file for file in backups}


def _outdated_by_force(old: Path) -> tuple[set[Path], set[Path]]:
    removed = _checkpoint_files(old)
    if not any(old.glob("consolidated*.safetensors")):  # then this common name is not Mistral's
        removed.discard(old / filenames.MISTRAL_PARAMS)
    # An adapter's weights stay, and need their config. transformers must not find it.
    set_aside = {old / filenames.ADAPTER_CONFIG} if any(old.glob("adapter_model.*")) else set()
    return removed - set_aside, set_aside


def _outdated_card(old: Path, new: Path) -> set[Path]:
    """The old card, if all that it adds to the new one is an earlier run's section."""
    with suppress(*_NO_FILE):
        card, fresh = old.read_bytes(), new.read_bytes() if new.exists() else b""
        if card != fresh and without_section(card) in (without_section(fresh), fresh, b""):
            return {old}
    return set()


def _copy_modes(old: Path, new: Path) -> None:
    """A rewritten file keeps its permissions. A hard-linked one has them already."""
    for entry in old.iterdir():
        successor = new / entry.name
        if successor.exists() and entry.exists() and successor.stat().st_nlink == 1:
            shutil.copymode(entry, successor)


def _carry(old: Path, new: Path, removed: set[Path]) -> str | None:
    """Returns the entry's new name. A file is hard-linked, so that an open log goes on growing."""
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


def _checkpoint_files(folder: Path) -> set[Path]:
    """Those with a name that loaders fix, and those that an index or a config points to.

    A pattern is no evidence: `consolidated_chats.jsonl` is not Mistral's weights.
    """
    names = set(filenames.FIXED_NAMES)
    for index in filenames.INDEXES:
        with suppress(*_NO_FILE, ValueError, LookupError, TypeError, AttributeError):
            listed = json.loads((folder / index).read_bytes())["weight_map"].values()
            names.update(file for file in listed if file.endswith((".safetensors", ".bin")))
    if not (folder / filenames.INDEX).exists():
        names.update(path.name for path in folder.iterdir() if _NUMBERED_SHARD.fullmatch(path.name))
    with suppress(CheckpointError):  # a broken config points to nothing
        configs = [file for file in filenames.AUTO_MAPS if (folder / file).is_file()]
        names |= remote_code(Folder(str(folder)), configs, lambda file: (folder / file).is_file())
    paths = [path for path in folder.iterdir() if path.name in names]
    if not (folder / filenames.CHAT_TEMPLATES).is_symlink():
        paths += folder.glob(f"{filenames.CHAT_TEMPLATES}/*.jinja")
    return {path for path in paths if not path.is_dir()}
