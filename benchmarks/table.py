"""Results as data."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def write_csv(file: Path, rows: Sequence[dict[str, Any]]) -> None:
    """A row may leave columns out."""
    columns = list({name: None for row in rows for name in row})
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
