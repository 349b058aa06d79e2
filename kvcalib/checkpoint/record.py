"""kvcalib.json: how an output was made. It holds no secrets, absolute paths or calibration text."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from kvcalib.errors import CheckpointError
from kvcalib.version import __version__

from . import filenames
from .contents import Checkpoint, Json
from .documents import read_document

FORMAT_VERSION = 1


def new_record(command: str, model: Checkpoint, libraries: Sequence[str] = ()) -> Json:
    """The keys that every record has. `libraries` are those that computed its figures."""
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {"kvcalib": __version__} | {name: version(name) for name in libraries},
        "source": identify(model),
        "alignments": alignments(model),
    }


def identify(checkpoint: Checkpoint) -> Json:
    """A hub id with its commit, or a folder's last component."""
    revision = checkpoint.files.revision
    name = checkpoint.name if revision else Path(checkpoint.name).resolve().name
    return {"model": name, "revision": revision}


def read_record(checkpoint: Checkpoint) -> Json:
    """The checkpoint's own record; empty if kvcalib did not write it."""
    if filenames.RECORD not in checkpoint.other_files:
        return {}
    return read_document(checkpoint.files, filenames.RECORD)


def alignments(checkpoint: Checkpoint) -> list[Json]:
    """The edits that `--align` has made to these weights, oldest first."""
    edits = read_record(checkpoint).get("alignments", [])
    if not isinstance(edits, list) or not all(isinstance(edit, dict) for edit in edits):
        raise CheckpointError(
            f"{checkpoint.name}/{filenames.RECORD} has malformed alignments.", "Restore the file."
        )
    return edits
