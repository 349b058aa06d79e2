"""What `data` names: a path, a data set on the Hugging Face Hub, or rows in memory."""

import glob
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from kvcalib.errors import OptionError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
NOT_DATA = re.compile(
    r"\..*|_SUCCESS|__MACOSX|(README|LICEN[CS]E)(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE
)
IN_MEMORY = "rows in memory"
PRIVATE = "private data"
HUB = "hf:"
HUB_SPELLING = f"{HUB}OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.=-]*)(?::([\w.]+))?)?(?:@([\w./-]+))?")

# A name, a list of row dictionaries, or a data set of the `datasets` library.
DataSource = str | Iterable[Any]
S = TypeVar("S", bound=DataSource)


@dataclass(frozen=True)
class HubId:
    repository: str
    config: str | None
    split: str | None
    revision: str | None


def resolve(source: S, folder: Path = Path()) -> S:
    """A hub id with its prefix, a path taken from `folder`, or rows in memory as they are."""
    if isinstance(source, str):
        return cast(S, _resolve_name(source, folder))
    check_in_memory(source)
    return source


def check_in_memory(source: object) -> None:
    """An iterator is refused because it could be read only once."""
    if not isinstance(source, list | tuple) and not is_dataset(source):
        raise OptionError(
            f"data is {type(source).__name__}.",
            "Give a path, a hub id, a list of row dictionaries or a datasets.Dataset.",
        )


def is_dataset(source: object) -> bool:
    """Whoever holds a data set has imported `datasets`, so this never has to."""
    datasets = sys.modules.get("datasets")
    classes = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return isinstance(source, tuple(getattr(datasets, name, ()) for name in classes))


def _resolve_name(source: str, folder: Path) -> str:
    """Whatever looks like a path stays one, so that a mistyped name is never sent to the hub."""
    if source.startswith(HUB):
        hub_id(source)
        return source
    # Unlike pathlib's, these two functions raise nothing for a name that cannot exist.
    path = folder / os.path.expanduser(source)  # noqa: PTH111
    local = format_of(path) in FORMATS or os.path.exists(folder / source.split("/")[0])  # noqa: PTH110
    return HUB + source if _HUB_ID.fullmatch(source) and not local else str(path)


def local_paths(source: DataSource) -> list[Path]:
    """The files and folders that a resolved source names: a pattern's are sorted."""
    if not isinstance(source, str) or source.startswith(HUB):
        return []
    if glob.escape(source) == source or os.path.lexists(source):
        return [Path(source)]
    # The folders that exist are taken literally, whatever is in their names.
    root = next(filter(os.path.isdir, Path(source).parents), Path())
    pattern = str(Path(source).relative_to(root))
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    paths = {root / name for name in names if not NOT_DATA.fullmatch(Path(name).name)}
    # `**` matches a folder and also its files, which must not be read twice.
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def hub_id(source: str) -> HubId:
    if not (match := _HUB_ID.fullmatch(source.removeprefix(HUB))):
        raise OptionError(f"{source} is not a hub id.", f"Write it as {HUB_SPELLING}.")
    return HubId(match[1], match[2] or None, match[3], match[4])


def public_name(source: DataSource) -> str:
    """A hub id whole, a path by its last component: the rest is private to one machine."""
    if not isinstance(source, str):
        return IN_MEMORY
    return source if source.startswith(HUB) else Path(os.path.abspath(source)).name  # noqa: PTH100


def unnamed(description: str) -> str:
    """The text of some `Rows` as an output may hold it: only the built-in text has its name."""
    return re.sub(
        r"(?s)(?<= rows of )(?!the built-in ).*?(?= and the built-in |\Z)", PRIVATE, description
    )


def format_of(path: Path) -> str:
    """The extension in lower case, under that of any compression."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSIONS else name).suffix
