"""A local file as UTF-8 text, gzipped or not."""

import gzip
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvcalib.errors import DataError

from .records import MAX_ROW, check_size
from .sources import FORMATS

ENCODING = "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=ENCODING) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {cause}.", "Check that the file is whole.") from error


def read_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Numbered from 1. A line past the limit is refused before the rest of it is read."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                check_size(f"{path}, line {number}", len(line))
            if "\0" in line:  # UTF-16 without a mark decodes as UTF-8, with these between letters
                raise DataError(
                    f"{path}, line {number} has a NUL, so it is not UTF-8 text.",
                    "Save it as UTF-8, without NUL characters.",
                )
            yield number, line


def not_utf8(name: object) -> DataError:
    return DataError(
        f"{name} is not UTF-8 text: it has another encoding, or is a binary file.",
        f"Save it as UTF-8. The formats are {', '.join(FORMATS)}.",
    )
