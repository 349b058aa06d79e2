"""A local file as lines of UTF-8 text, compressed or not."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from kvcalib.errors import DataError

from .records import MAX_ROW, Record, check_size
from .sources import COMPRESSIONS, FORMATS

_NOT_PROSE = re.compile(r'version https://git-lfs|\s*\[?\{.*"(text|messages|input_ids)"\s*:')


def _open_zstd(file: BinaryIO) -> Any:
    import pyarrow  # the standard library reads Zstandard only from Python 3.14

    return pyarrow.input_stream(file, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def read_text(path: Path) -> Iterator[Record]:
    """A .txt file has one row a line."""
    for number, line in read_lines(path):
        where = f"{path}, line {number}"
        refuse_nul(where, line)
        if number == 1 and _NOT_PROSE.match(line[:4096]):
            raise DataError(
                f"{path} holds JSON rows or a Git LFS pointer, not text: it starts {line[:40]!r}.",
                "Name JSON Lines .jsonl; for a pointer, run `git lfs pull`.",
            )
        yield Record(where, {"text": line.removesuffix("\n")})


def read_lines(
    path: Path, newline: str | None = None, errors: str = "strict"
) -> Generator[tuple[int, str], None, None]:
    """Numbered from 1. A line past the limit is refused before the rest of it is read."""
    with open_text(path, newline, errors) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                check_size(f"{path}, line {number}", len(line))
            yield number, line


@contextmanager
def open_text(path: Path, newline: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    decompress = _DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)
    try:
        with (
            path.open("rb") as file,
            io.TextIOWrapper(decompress(file), "utf-8-sig", errors, newline) as stream,
        ):
            yield stream
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {cause}.", "Check that the file is whole.") from error


def refuse_nul(where: str, line: str) -> None:
    """UTF-16 without a byte order mark decodes as UTF-8, with a NUL between letters."""
    if "\0" in line:
        raise DataError(
            f"{where} has a NUL, so it is not UTF-8 text.",
            "Save it as UTF-8, without NUL characters.",
        )


def not_utf8(name: object) -> DataError:
    return DataError(
        f"{name} is not UTF-8 text: it has another encoding, or is a binary file.",
        f"Save it as UTF-8. The formats are {', '.join(FORMATS)}. A compressed file's name must "
        f"end in one of {', '.join(COMPRESSIONS)}.",
    )
