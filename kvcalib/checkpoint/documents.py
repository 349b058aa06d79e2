"""A checkpoint's JSON files."""

import json
from typing import Any

from kvcalib.errors import CheckpointError

from .files import Files, check_not_pointer

Json = dict[str, Any]

MAX_BYTES = 200_000_000  # an index of 90,000 tensors takes about 9 MB
MAX_DEPTH = 64


def read_document(files: Files, file: str) -> Json:
    def broken(fault: str, fix: str = "Repair the file.") -> CheckpointError:
        return CheckpointError(f"{files.name}/{file} {fault}.", fix)

    if (size := files.size(file)) > MAX_BYTES:
        raise broken(f"has {size:,} bytes; the limit for a JSON file is {MAX_BYTES:,}")
    files.fetch([file])
    data = files.read(file, 0, size)
    check_not_pointer(files, file, data)
    try:
        document = json.loads(data.decode())  # as strict as the engines, which refuse a BOM
    except (ValueError, RecursionError) as error:
        raise broken(f"is not valid JSON: {error}", "Repair it, as UTF-8 without a BOM.") from error
    if not isinstance(document, dict):
        raise broken("is not a JSON object")
    if _depth(document) > MAX_DEPTH:
        raise broken(f"is nested more than {MAX_DEPTH} levels deep")
    return document


def encode_document(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _depth(document: Json) -> int:
    level: list[Any] = [document]
    depth = 0
    while level:
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if type(child) in (dict, list)]
        depth += 1
    return depth
