"""What a `--data` argument names: a path, or a data set on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kvcalib.errors import OptionError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
HUB = "hf:"
HUB_SPELLING = f"{HUB}OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.=-]*)(?::([\w.]+))?)?(?:@([\w./-]+))?")


@dataclass(frozen=True)
class HubId:
    repository: str
    config: str | None
    split: str | None
    revision: str | None


def resolve(source: str, folder: Path = Path()) -> str:
    """A hub id with its prefix, or a path taken from `folder`.

    Whatever looks like a path stays one, so that a mistyped file name is never sent to the hub.
    """
    if source.startswith(HUB):
        hub_id(source)
        return source
    # Unlike pathlib's, these two functions raise nothing for a name that cannot exist.
    path = folder / os.path.expanduser(source)  # noqa: PTH111
    local = format_of(path) in FORMATS or os.path.exists(folder / source.split("/")[0])  # noqa: PTH110
    return HUB + source if _HUB_ID.fullmatch(source) and not local else str(path)


def hub_id(source: str) -> HubId:
    if not (match := _HUB_ID.fullmatch(source.removeprefix(HUB))):
        raise OptionError(f"{source} is not a hub id.", f"Write it as {HUB_SPELLING}.")
    return HubId(match[1], match[2] or None, match[3], match[4])


def public_name(source: str) -> str:
    """A hub id whole, a path by its last component: the rest is private to one machine."""
    return source if source.startswith(HUB) else Path(os.path.abspath(source)).name  # noqa: PTH100


def format_of(path: Path) -> str:
    """The extension in lower case, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
