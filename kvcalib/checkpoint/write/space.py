"""Whether an output will fit, which is known before the model runs."""

import json
import shutil
import tempfile
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import OutputError

from .copier import companions, reflink, reusable_shards
from .destination import Destination, as_output_error


def check_space(
    source: Checkpoint,
    edited: Checkpoint,
    destination: Destination,
    edited_prefixes: tuple[str, ...] = (),
    scratch_bytes: int = 0,
) -> int:
    """Returns the bytes to write, but for headers and kvcalib.json, of a few kilobytes each."""
    folder = source.files.fetch(())
    _, unchanged = reusable_shards(source, edited, edited_prefixes)
    sizes = {file: sum(t.end - t.start for t in tensors) for file, tensors in edited.shards.items()}
    rest = sum(len(json.dumps(document, indent=2)) for document in edited.documents.values())
    rest += scratch_bytes + sum(size for file, size in sizes.items() if file not in unchanged)
    with as_output_error(destination.name):
        if not destination.in_place:
            rest += sum(map(source.files.size, companions(edited)))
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
        return reflink(old, new)


def _nearest(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())
