"""Rows streamed by the `datasets` library, which is imported only when a source needs it."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvcalib.errors import DataError, KvcalibError

from .columns import wanted_columns
from .lines import not_utf8
from .records import Record
from .sources import HUB_SPELLING, hub_id

_BATCH_ROWS = 64
_HUB_FIX = (
    f"Check the id ({HUB_SPELLING}), the network and HF_HUB_OFFLINE. A gated or private data set "
    "needs `hf auth login` or HF_TOKEN."
)


def read_parquet(path: Path, text_column: str | None) -> Iterator[Record]:
    with _library(path, "Check that the file is whole, and no Git LFS pointer.") as (_, cache):
        rows = _open_file("parquet", path, cache, batch_size=_BATCH_ROWS)
        yield from _records(path, rows, text_column)


def read_saved(folder: Path, text_column: str | None) -> Iterator[Record]:
    fix = "Give the whole folder that `save_to_disk` wrote, or that of one split."
    with _library(folder, fix) as (datasets, _):
        saved = datasets.load_from_disk(str(folder.resolve()))
        yield from _records(folder, _one_split(folder, saved, fix), text_column)


def read_hub(source: str, text_column: str | None) -> Iterator[Record]:
    hub = hub_id(source)
    with _library(source, _HUB_FIX) as (datasets, cache):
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


def read_csv(
    path: Path, columns: list[str], fix: str, **options: Any
) -> Iterator[list[str | None]]:
    """Each row's cells, with no type inferred: "007" and "NA" stay as they are."""
    with _library(path, fix) as (datasets, cache):
        features = datasets.Features({name: datasets.Value("string") for name in columns})
        for row in _each(
            _open_file("csv", path, cache, names=columns, features=features, **options)
        ):
            yield [row[name] for name in columns]


def _open_file(builder: str, path: Path, cache: str, **options: Any) -> Any:
    """`load_dataset` would take the path as a glob, and report each local read over the network."""
    from datasets.data_files import DataFilesDict, DataFilesList

    files = DataFilesDict(train=DataFilesList([str(path.absolute())], [()]))
    module = import_module(f"datasets.packaged_modules.{builder}.{builder}")
    reader = getattr(module, builder.title())(data_files=files, cache_dir=cache, **options)
    return reader.as_streaming_dataset("train")


def _one_split(name: object, loaded: Any, fix: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    if "train" not in loaded and len(loaded) != 1:
        raise DataError(f"{name} has no train split, only {', '.join(loaded)}.", fix)
    return loaded["train" if "train" in loaded else next(iter(loaded))]


def _records(name: object, rows: Any, text_column: str | None) -> Iterator[Record]:
    if rows.column_names:  # leave images and audio undecoded
        columns = wanted_columns(str(name), tuple(rows.column_names), text_column)
        rows = rows.select_columns(columns)
    for number, row in enumerate(_each(rows), 1):
        yield Record(f"{name}, row {number}", {k: _without_nulls(v) for k, v in row.items()})


def _each(rows: Any) -> Iterator[dict[str, Any]]:
    for batch in rows.with_format(None).iter(_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its peers, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(item) for item in value]
    return value


@contextmanager
def _library(name: object, fix: str) -> Iterator[tuple[Any, str]]:
    """The module, silenced, and a cache folder that is removed afterwards."""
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
            yield datasets, stack.enter_context(TemporaryDirectory(prefix="kvcalib-data-"))
        except KvcalibError:
            raise
        except UnicodeDecodeError as error:
            raise not_utf8(name) from error
        except Exception as error:  # Arrow, pandas, fsspec and the hub client share no base class
            cause = re.sub(r"\s+", " ", str(error)).strip(" .") or type(error).__name__
            raise DataError(f"Cannot read {name}: {cause:.500}.", fix) from error
