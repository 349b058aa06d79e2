"""Results as data."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def write_csv(file: Path, rows: Sequence[dict[str, Any]]) -> None:
    """The first row names the columns; later ones may leave some empty."""
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
