"""The Python files that a model's configs name. They are read, never run."""

import re
from collections.abc import Callable, Iterable

from .documents import Json, read_document
from .files import Files

# transformers 5.17, dynamic_module_utils.py: get_relative_imports.
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)
_CLASS = re.compile(r"(\w+)\.\w+")  # `owner/name--module.Class` lies in another repository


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
