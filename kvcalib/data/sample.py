"""A seeded sample of several sources, in memory that does not grow with their size."""

import heapq
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, zip_longest

from kvcalib.errors import DataError
from kvcalib.options import DataOptions

from .content import Content, content_of
from .logs import as_conversations
from .read import read_records
from .records import Record, is_blank
from .sources import HUB, IN_MEMORY

# A hub stream is left after this many rows for each one wanted, but not before the minimum.
HUB_ROWS_A_SAMPLE = 20
HUB_MIN_ROWS = 1000


@dataclass(frozen=True)
class Drawn:
    """`source` is a path, a hub id, or the name of rows in memory.

    `unreadable` counts the lines of that source that are not JSON, and were left out.
    """

    source: str
    content: Content
    unreadable: int = 0


def draw(
    options: DataOptions, spare: int = 0, *, from_end: bool = False
) -> tuple[list[Drawn], int]:
    """Up to `samples + spare` rows, and the number of blank ones passed over.

    The seed shuffles each source, and the sources then take turns. `spare` never changes the rows
    before it. `from_end` takes the other end of the same shuffle, which calibration reaches last.
    """
    count = options.samples + spare
    pools = [_pool(options, index, count, from_end) for index in range(len(options.data))]
    turns = chain.from_iterable(zip_longest(*(rows for rows, _ in pools)))
    return [row for row in turns if row][:count], sum(skipped for _, skipped in pools)


def _pool(options: DataOptions, index: int, count: int, from_end: bool) -> tuple[list[Drawn], int]:
    source, skipped, unreadable = options.data[index], 0, 0
    name = source if isinstance(source, str) else IN_MEMORY
    reach = max(HUB_MIN_ROWS, HUB_ROWS_A_SAMPLE * options.samples)

    def contents() -> Iterator[Content]:
        nonlocal skipped, unreadable
        with closing(read_records(source, options.text_column)) as stored:
            records = _first(stored, reach) if name.startswith(HUB) else stored
            for record in records if options.text_column else as_conversations(records):
                if record.unreadable:
                    unreadable += 1
                elif content := content_of(record, options.text_column):
                    yield content
                else:
                    skipped += 1

    # Only rows with content draw a number, so blank ones do not move the sample.
    number = random.Random(f"{options.seed}/{index}").random
    take = heapq.nlargest if from_end else heapq.nsmallest
    chosen = take(count, contents(), key=lambda _: number())
    if not chosen:
        fault = "has only blank rows" if skipped else "is empty: it has no rows"
        subject = source if isinstance(source, str) else f"The source of {IN_MEMORY}"
        raise DataError(f"{subject} {fault}.", "Give it some text, or leave it out.")
    return [Drawn(name, content, unreadable) for content in chosen], skipped


def _first(records: Iterator[Record], count: int) -> Iterator[Record]:
    """So many that are not blank, and the blank ones among them."""
    for record in records:
        yield record
        count -= not all(map(is_blank, record.fields.values()))
        if not count:
            return
