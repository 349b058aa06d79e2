"""How much a write will take, known before any work is done."""

import json
import shutil
from pathlib import Path

from ..errors import OutputError
from .contents import Checkpoint
from .staging import Destination


def bytes_to_write(
    source: Checkpoint,
    edited: Checkpoint,
    destination: Destination,
    copy: bool,
    edited_prefixes: tuple[str, ...] = (),
) -> int:
    """Linked shards are free. A shard with a tensor under `edited_prefixes` will be rewritten."""
    folder = source.files.fetch(())
    linkable = not copy and folder.stat().st_dev == _nearest(destination.path).stat().st_dev
    total = sum(len(json.dumps(document, indent=2)) for document in edited.documents.values())
    for tensors in filter(None, edited.shards.values()):
        unchanged = tensors == source.shards.get(tensors[0].origin or "")
        if not (linkable and unchanged) or any(t.name.startswith(edited_prefixes) for t in tensors):
            total += sum(tensor.end - tensor.start for tensor in tensors)
    if not destination.in_place:
        total += sum(map(source.files.size, edited.other_files))
    return total


def check_space(needed: int, destination: Destination) -> None:
    free = shutil.disk_usage(_nearest(destination.path)).free
    if needed > free:
        raise OutputError(
            f"{destination.name} needs {needed:,} bytes, and its file system has {free:,} free.",
            "Free some space, or write on the source's file system, where weights are linked.",
        )


def _nearest(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.exists())
