"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kvcalib.errors import DataError

from .records import Record, columns_to_load

_BATCH_ROWS = 64


def read_parquet(path: Path, text_column: str | None) -> Iterator[Record]:
    try:
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream, pre_buffer=False)
            for number, row in enumerate(_rows(path, file, text_column), 1):
                yield Record(f"{path}, row {number}", row, "arrow")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(
            f"Cannot read {path}: {str(error).strip(' .'):.500}.",
            "Check that the file is whole, and no Git LFS pointer.",
        ) from error


def _rows(path: Path, file: Any, text_column: str | None) -> Iterator[dict[str, Any]]:
    columns = columns_to_load(str(path), tuple(file.schema_arrow.names), text_column)
    for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
        row_type = pa.struct(batch.schema)
        for row in batch.to_pylist():
            yield _parse_json_values(row, row_type)


def _parse_json_values(value: Any, kind: Any) -> Any:
    """`datasets` stores mixed values in Arrow's JSON type, which pyarrow gives as text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _parse_json_values(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and value and not isinstance(value[0], int | tuple):
        return [_parse_json_values(item, getattr(kind, "value_type", pa.null())) for item in value]
    return value
