"""Which folders a run may write, and what it may remove from them."""

import os
from collections.abc import Iterator
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.errors import OutputError

_ELSEWHERE = "Choose another folder."
_MOST_HOPS = 40  # Linux follows no longer chain of links


def check_outside_hub_cache(name: str, path: Path) -> None:
    """By its layout, since a machine may have caches other than the one that HF_HOME names."""
    for folder in (path, *path.parents):
        if folder.name.startswith(("models--", "datasets--")) and (folder / "snapshots").is_dir():
            raise OutputError(
                f"{name} is in the hub cache, which is never changed.", "Write elsewhere with -o."
            )


def check_apart(name: str, path: Path, source: Path) -> None:
    """Replacing `path` must leave the checkpoint in `source` as it is."""
    if path == source:
        raise OutputError(f"{name} is the input.", "Choose another folder, or use --in-place.")
    if path in source.parents:
        raise OutputError(f"{name} contains the input.", _ELSEWHERE)
    check_not_linked(name, path, source)


def check_not_linked(name: str, path: Path, source: Path) -> None:
    for link in (*source.iterdir(), *source.glob(f"{filenames.CHAT_TEMPLATES}/*")):
        if any(path in hop.parents for hop in _hops(link)):
            raise OutputError(f"The input's {link.name} links to a file in {name}.", _ELSEWHERE)


def check_replaceable(name: str, path: Path, *, force: bool) -> None:
    if not is_occupied(path):
        return
    weights = (path / filenames.INDEX).exists() or any(path.glob("model*.safetensors"))
    if not (path / filenames.CONFIG).is_file() or not weights:
        raise OutputError(
            f"{name} already exists and is not a checkpoint, so not even --force replaces it.",
            "Choose another folder, or remove this one yourself.",
        )
    if not force:
        raise OutputError(f"{name} already exists.", "Choose another folder, or use --force.")


def check_movable(name: str, path: Path) -> None:
    if os.path.ismount(path):
        raise OutputError(
            f"{name} is a mount point, which cannot be replaced in one step.",
            f"Write a folder inside it: -o {Path(name, 'model')}.",
        )
    for folder, _, _ in os.walk(path):
        if os.path.ismount(folder):
            raise OutputError(f"{name} holds the mount point {folder}.", "Write elsewhere with -o.")
    if path.exists() and not os.access(path, os.W_OK):
        raise OutputError(f"{name} is read-only.", "Write elsewhere with -o.")


def is_occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _hops(link: Path) -> Iterator[Path]:
    """Each file on a link's way: removing any one of them breaks it."""
    for _ in range(_MOST_HOPS):
        if not link.is_symlink():
            return
        target = link.parent / link.readlink()
        link = Path(os.path.realpath(target.parent), target.name)
        yield link
