"""Add the verdict to the record and the model card of an output that is already in its place.

Call these while the output is `reserved`. A new file is renamed over the old one. So a kill leaves
one or the other, and a folder that shares the old one by a link keeps it as it was.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.card import with_section
from kvcalib.checkpoint.documents import Json, read_document
from kvcalib.checkpoint.record import write_record
from kvcalib.checkpoint.source.folder import Folder

from .destination import as_output_error
from .staging import sync


def record_verdict(folder: Path, verdict: Json) -> None:
    """Set the key `verdict` of the folder's kvcalib.json."""
    record = read_document(Folder(str(folder)), filenames.RECORD)
    with _replacing(folder / filenames.RECORD) as new:
        write_record(new, record | {"verdict": verdict})


def record_card(folder: Path, section: str) -> None:
    """Put this in the folder's README.md, in place of any section that kvcalib wrote before."""
    card = folder / filenames.CARD
    with _replacing(card) as new:
        new.write_bytes(with_section(card.read_bytes() if card.exists() else b"", section))


@contextmanager
def _replacing(old: Path) -> Iterator[Path]:
    new = old.with_name(filenames.NEXT_RECORD)
    with as_output_error(str(old.parent)):
        new.unlink(missing_ok=True)  # left by a killed run
        try:
            yield new
            if old.exists():
                shutil.copymode(old, new)
            sync(new)
            new.replace(old)
        finally:
            new.unlink(missing_ok=True)
        sync(old.parent)
