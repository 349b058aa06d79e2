"""How much a write will take, known before any work is done."""

import json
import shutil
from pathlib import Path

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.names import starts_with_any
from kvcalib.errors import OutputError

from .destination import Destination, as_output_error
from .writer import companions


def bytes_to_write(
    source: Checkpoint,
    edited: Checkpoint,
    destination: Destination,
    copy: bool,
    edited_prefixes: tuple[str, ...] = (),
) -> int:
    """Linked shards are free. A shard with a tensor under `edited_prefixes` will be rewritten.

    Shard headers and kvcalib.json, a few kilobytes each, are not counted.
    """
    folder, is_edited = source.files.fetch(()), starts_with_any(edited_prefixes)
    total = sum(len(json.dumps(document, indent=2)) for document in edited.documents.values())
    with as_output_error(destination.name):
        device = _device(destination.stage)
        for tensors in filter(None, edited.shards.values()):
            origin = tensors[0].origin or ""
            rewritten = tensors != source.shards.get(origin) or any(
                is_edited(tensor.name) for tensor in tensors
            )
            if copy or rewritten or _device(folder / origin) != device:
                total += sum(tensor.end - tensor.start for tensor in tensors)
        if not destination.in_place:
            total += sum(map(source.files.size, companions(edited)))
    return total


def check_space(needed: int, destination: Destination) -> None:
    with as_output_error(destination.name):
        free = shutil.disk_usage(_nearest(destination.stage)).free
    if needed > free:
        raise OutputError(
            f"{destination.name} needs {needed:,} bytes, and its file system has {free:,} free.",
            "Free some space, or write on the source's file system, where weights are linked.",
        )


def _device(path: Path) -> int:
    return _nearest(path).stat().st_dev


def _nearest(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())
