"""Which files of a folder are known to be its checkpoint's. `--force` removes those alone."""

import json
import re
from contextlib import suppress
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.source.folder import Folder
from kvcalib.checkpoint.source.remote_code import remote_code
from kvcalib.errors import CheckpointError

_NUMBERED_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def checkpoint_files(folder: Path) -> set[Path]:
    """Those with a name that loaders fix, and those that an index or a config points to.

    A pattern is no evidence: `consolidated_chats.jsonl` is not Mistral's weights.
    """
    names = set(filenames.PARTS)
    for index in filenames.INDEXES:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            listed = json.loads((folder / index).read_bytes())["weight_map"].values()
            names.update(file for file in listed if file.endswith((".safetensors", ".bin")))
    if not (folder / filenames.INDEX).exists():
        names.update(path.name for path in folder.iterdir() if _NUMBERED_SHARD.fullmatch(path.name))
    with suppress(CheckpointError):  # a broken config points to nothing
        names |= remote_code(Folder(str(folder)), lambda file: (folder / file).is_file())
    paths = [path for path in folder.iterdir() if path.name in names]
    if not (folder / filenames.CHAT_TEMPLATES).is_symlink():
        paths += folder.glob(f"{filenames.CHAT_TEMPLATES}/*.jinja")
    return {path for path in paths if not path.is_dir()}
