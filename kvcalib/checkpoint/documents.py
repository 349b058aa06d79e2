"""A checkpoint's JSON files, and the Python files that they name. Those are read, never run."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from kvcalib.errors import CheckpointError

from .files import Files, check_not_pointer

Json = dict[str, Any]

MAX_BYTES = 200_000_000  # an index of 90,000 tensors takes about 9 MB
MAX_DEPTH = 64
# transformers 5.17, dynamic_module_utils.py: get_relative_imports.
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)
_CLASS = re.compile(r"(\w+)\.\w+")  # `owner/name--module.Class` lies in another repository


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


def remote_code(files: Files, configs: Iterable[str], exists: Callable[[str], bool]) -> set[str]:
    """The modules that `auto_map` names in `configs`, and those that they import in turn."""
    pending = {module for file in configs for module in _modules(read_document(files, file))}
    seen, found = set(), set()
    while pending:
        module = pending.pop()
        seen.add(module)
        if exists(file := f"{module}.py"):
            found.add(file)
            source = (files.fetch([file]) / file).read_bytes()
            pending |= {name.decode() for name in _IMPORT.findall(source)} - seen
    return found


def _modules(config: Json) -> list[str]:
    """A tokenizer's entry is a pair of classes, slow and fast, of which either may be null."""
    auto_map = config.get("auto_map")
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    names = (name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
    return [match[1] for name in names if (match := _CLASS.fullmatch(str(name)))]
