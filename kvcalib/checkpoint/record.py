"""kvcalib.json: how an output was made. It holds no secrets, absolute paths or calibration text."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..version import __version__
from .contents import Checkpoint, Json

FORMAT_VERSION = 1


def new_record(command: str, model: Checkpoint, libraries: Sequence[str] = ()) -> Json:
    """The keys that every record has. `libraries` are those that computed its figures."""
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {"kvcalib": __version__} | {name: version(name) for name in libraries},
        "source": identify(model),
    }


def identify(checkpoint: Checkpoint) -> Json:
    """A hub id with its commit, or a folder's last component."""
    revision = checkpoint.files.revision
    name = checkpoint.name if revision else Path(checkpoint.name).resolve().name
    return {"model": name, "revision": revision}
