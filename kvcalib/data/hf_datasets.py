"""Hub data sets, saved ones and `Dataset` objects. `datasets` is imported only to read one."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvcalib.errors import DataError, KvcalibError

from .records import Record, columns_to_load
from .sources import HUB_SPELLING, IN_MEMORY, hub_id
from .text_files import not_utf8

_BATCH_ROWS = 64
_HUB_FIX = (
    f"Check the id ({HUB_SPELLING}), the network and HF_HUB_OFFLINE. A gated or private data set "
    "needs `hf auth login` or HF_TOKEN."
)


def read_saved(folder: Path, text_column: str | None) -> Iterator[Record]:
    fix = "Give the whole folder that `save_to_disk` wrote, or that of one split."
    with _quiet_datasets(folder, fix) as datasets:
        saved = datasets.load_from_disk(str(folder.resolve()))
        yield from _records(folder, _one_split(folder, saved, fix), text_column)


def read_hub(source: str, text_column: str | None) -> Iterator[Record]:
    hub = hub_id(source)
    with (
        _quiet_datasets(source, _HUB_FIX) as datasets,
        TemporaryDirectory(prefix="kvcalib-data-") as cache,
    ):
        loaded = datasets.load_dataset(
            hub.repository,
            hub.config,
            split=hub.split,
            revision=hub.revision,
            streaming=True,
            cache_dir=cache,
        )
        rows = _one_split(source, loaded, f"Name one: {HUB_SPELLING}.")
        yield from _records(source, rows, text_column)


def read_dataset(
    dataset: Any, text_column: str | None, read_rows: Callable[[Any], Iterator[Record]]
) -> Iterator[Record]:
    with _quiet_datasets(IN_MEMORY, "Check that the data set can be iterated."):
        rows = _one_split("The DatasetDict", dataset, "Give one of its splits.")
        if getattr(rows, "format", {}).get("type") == "custom":
            yield from read_rows(rows)  # `with_transform` makes its columns as each row is read
        else:
            yield from _records(IN_MEMORY, rows, text_column)


def _one_split(name: object, loaded: Any, fix: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    if "train" not in loaded and len(loaded) != 1:
        raise DataError(f"{name} has no train split, only {', '.join(loaded)}.", fix)
    return loaded["train" if "train" in loaded else next(iter(loaded))]


def _records(name: object, rows: Any, text_column: str | None) -> Iterator[Record]:
    if rows.column_names:  # a stream may not know them before its first row
        rows = rows.select_columns(
            columns_to_load(str(name), tuple(rows.column_names), text_column)
        )
    number = 0
    for batch in rows.with_format(None).iter(_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield Record(f"{name}, row {number}", dict(zip(batch, values, strict=True)), "arrow")


@contextmanager
def _quiet_datasets(name: object, fix: str) -> Iterator[Any]:
    """The `datasets` module, with its logs and bars off, and its errors turned into ours."""
    try:
        import datasets
    except ImportError as error:
        raise DataError(
            f"Reading {name} needs the datasets library: {error}.",
            "Run `pip install datasets`, or give JSON Lines.",
        ) from error
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("datasets", "huggingface_hub")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if datasets.is_progress_bar_enabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        try:
            yield datasets
        except KvcalibError:
            raise
        except UnicodeDecodeError as error:
            raise not_utf8(name) from error
        except Exception as error:  # Arrow, pandas, fsspec and the hub client share no base class
            cause = re.sub(r"\s+", " ", str(error)).strip(" .") or type(error).__name__
            raise DataError(f"Cannot read {name}: {cause:.500}.", fix) from error
