"""The text that ships with kvcalib: one part to calibrate on, and one held out."""

from dataclasses import dataclass
from importlib.resources import as_file, files
from typing import Literal

import numpy as np

from kvcalib.options import DEFAULT_LENGTH

from .content import content_of
from .encode import Encoder
from .json_files import read_json_lines
from .rows import Row

Part = Literal["calibration", "heldout"]
ORIGINS = {"calibration": "the built-in corpus", "heldout": "the built-in held-out text"}
# What two CPU cores get through in about five minutes, with a 135M model.
_CPU_TOKENS = {"calibration": 24_000, "heldout": 4_000}


@dataclass(frozen=True)
class Document:
    """`kind` is prose, chat, code and so on."""

    kind: str
    ids: Row


def documents(encoder: Encoder, part: Part, length: int, in_full: bool) -> list[Document]:
    """Stored so that any first few are varied. Without `in_full`, as many as suit a CPU.

    Beyond the default length, they are joined end to end. No row holds one twice, which would make
    the text easy and hide what fp8 costs.
    """
    with as_file(files("kvcalib.data") / "corpus" / f"{part}.jsonl") as path:
        found = [
            Document(record.fields["kind"], encoder.encode(content, plain_chat=True))
            for record in read_json_lines(path)
            if (content := content_of(record, None))
        ]
    if length > DEFAULT_LENGTH:
        joined = np.concatenate([document.ids for document in found])
        found = [Document("mixed", joined[n : n + length]) for n in range(0, len(joined), length)]
    elif in_full and part == "heldout":
        found = [_filled(document, found, length) for document in found]
    if in_full:
        return found
    before = np.cumsum([0] + [min(len(document.ids), length) for document in found])
    return found[: int((before < _CPU_TOKENS[part]).sum())]


def _filled(first: Document, found: list[Document], length: int) -> Document:
    """Continued with others, its own kind first, so that every row tests every position."""
    ordered = sorted(found, key=lambda other: (other is not first, other.kind != first.kind))
    whole = np.concatenate([document.ids for document in ordered])
    return Document(first.kind, whole[: max(length, len(first.ids))])
