"""Send each source to the reader of its format."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kvcalib.errors import DataError

from .csv_files import read_csv
from .hf_datasets import read_dataset, read_hub, read_saved
from .json_files import read_json, read_json_lines
from .records import Record
from .sources import (
    FORMATS,
    HUB,
    HUB_SPELLING,
    IN_MEMORY,
    NOT_DATA,
    DataSource,
    check_in_memory,
    format_of,
    is_dataset,
    local_paths,
)
from .text_files import read_text

_SAVED = ({"dataset_dict.json"}, {"state.json", "dataset_info.json"})


def read_records(
    source: DataSource, text_column: str | None = None
) -> Generator[Record, None, None]:
    """Every row in stored order, blank ones too. `source` is as `sources.resolve` gives it."""
    if not isinstance(source, str):
        check_in_memory(source)
        if is_dataset(source):
            yield from read_dataset(source, text_column, _read_rows)
        else:
            yield from _read_rows(source)
    elif source.startswith(HUB):
        yield from read_hub(source, text_column)
    else:
        yield from _read_local(source, text_column)


def _read_local(source: str, text_column: str | None) -> Iterator[Record]:
    if not (paths := local_paths(source)):
        raise DataError(
            f"No data file matches {source}.", "Correct the pattern, or give a file or a folder."
        )
    try:
        for path in paths:
            path.stat()
            yield from _read_path(path, text_column)
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename or source}: {error.strerror}.",
            f"Give a file, a folder, or a hub data set as {HUB_SPELLING}.",
        ) from error


def _read_path(path: Path, text_column: str | None) -> Iterator[Record]:
    if path.is_dir():
        return _read_folder(path, text_column)
    match format_of(path):
        case ".json":
            return read_json(path)
        case ".csv" | ".tsv":
            return read_csv(path, text_column)
        case ".txt":
            return read_text(path)
        case ".parquet":
            from .parquet_files import read_parquet  # only this format pays for pyarrow

            return read_parquet(path, text_column)
        case _:
            return read_json_lines(path)


def _read_folder(folder: Path, text_column: str | None) -> Iterator[Record]:
    entries = sorted(path for path in folder.iterdir() if not NOT_DATA.fullmatch(path.name))
    if any(all((folder / name).exists() for name in marks) for marks in _SAVED):
        yield from read_saved(folder, text_column)
        return
    for path in entries:
        if not path.is_dir() and format_of(path) not in FORMATS:
            raise DataError(
                f"{path} is in none of the formats {', '.join(FORMATS)}.",
                "Move it out of the folder, or give --data the files to read.",
            )
    for path in entries:
        yield from _read_path(path, text_column)


def _read_rows(rows: Iterable[object]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        where = f"{IN_MEMORY}, row {number}"
        if not isinstance(row, Mapping | None):
            raise DataError(
                f"{where} is {type(row).__name__}, not a dictionary.",
                'Give each row as a dictionary, such as {"text": "..."}.',
            )
        yield Record(where, _as_json(row or {}))


def _as_json(value: Any) -> Any:
    """A copy with the types that a JSON file would give: tuples, arrays and tensors are lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _as_json(item) for item in value]
    return value
