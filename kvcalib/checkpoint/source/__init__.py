"""Where a checkpoint's bytes come from: a folder, or a Hugging Face repository."""

import re
from pathlib import Path

from kvcalib.checkpoint.files import Files, escaped
from kvcalib.checkpoint.other_kinds import not_a_folder
from kvcalib.errors import CheckpointError

from .folder import open_folder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: str | Path, revision: str | None = None) -> Files:
    """Take `model` as a folder if there is one of that name, else as a hub id."""
    if (shown := escaped(str(model))) != str(model):
        raise CheckpointError(
            f"The name {shown} is not UTF-8, so safetensors and tokenizers cannot open it.",
            "Rename the folder.",
        )
    path = Path(model)
    if model != "" and path.is_dir():
        if revision is not None:
            raise CheckpointError(
                f"{model} is a folder, so it has no revision {revision!r}.",
                "Drop --revision, or give a Hugging Face model id.",
            )
        return open_folder(str(model))
    if path.is_file():
        raise not_a_folder(str(model))
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"There is no folder {model}.", "Give a checkpoint folder or a Hugging Face model id."
        )
    from .hub import open_repository  # the hub client is slow to import

    return open_repository(model, revision)
