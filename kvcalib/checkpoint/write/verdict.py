"""Add the verdict to the record of an output that is already in its place."""

import shutil
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.documents import Json, read_document
from kvcalib.checkpoint.record import write_record
from kvcalib.checkpoint.source.folder import Folder

from .destination import as_output_error
from .staging import sync


def record_verdict(folder: Path, verdict: Json) -> None:
    """Set the key `verdict` of the folder's kvcalib.json. Call it while the output is `reserved`.

    A new file is renamed over the old one. So a kill leaves one or the other, and a folder that
    shares the old one by a link keeps it as it was.
    """
    record = read_document(Folder(str(folder)), filenames.RECORD)
    old, new = folder / filenames.RECORD, folder / filenames.NEXT_RECORD
    with as_output_error(str(folder)):
        new.unlink(missing_ok=True)  # left by a killed run
        try:
            write_record(new, record | {"verdict": verdict})
            shutil.copymode(old, new)
            sync(new)
            new.replace(old)
        finally:
            new.unlink(missing_ok=True)
        sync(folder)
