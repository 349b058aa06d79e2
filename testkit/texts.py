"""Texts that nobody wrote for kvcalib, and that any Linux machine with Python has.

They change with Python's version. For the same text on two machines, save one's with
`python -m testkit.texts FILE`, and set KVCALIB_OUTSIDE_TEXTS=FILE on both.
"""

import gzip
import json
import os
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

_MODULES = ("argparse", "tarfile", "difflib", "ipaddress", "statistics", "zipapp", "calendar")
_LICENCES = ("GPL-3", "MPL-2.0", "GFDL-1.3", "Apache-2.0", "CC0-1.0", "Artistic")


def outside_texts() -> dict[str, str]:
    if saved := os.environ.get("KVCALIB_OUTSIDE_TEXTS"):
        return dict(json.loads(gzip.decompress(Path(saved).read_bytes())))
    library = Path(sysconfig.get_path("stdlib"))
    # Python's help topics repeat whole paragraphs, which would make the text easy.
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    return {
        "docs": "\n\n".join(paragraphs),
        "code": "\n".join((library / f"{name}.py").read_text() for name in _MODULES),
        "legal": "\n".join(Path("/usr/share/common-licenses", n).read_text() for n in _LICENCES),
    }


def cut(tokenizer: Any, text: str, rows: int, length: int) -> list[list[int]]:
    """Up to `rows` windows that do not overlap, spread over the text. Each opens with any BOS."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    rows = min(rows, len(ids) // length)
    opening = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    starts = range(0, len(ids), len(ids) // rows)[:rows]
    return [opening + ids[start + len(opening) : start + length] for start in starts]


def save_rows(file: Path, rows: list[list[int]]) -> Path:
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return file


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(gzip.compress(json.dumps(outside_texts()).encode(), mtime=0))
