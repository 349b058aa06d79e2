"""Bring a checkpoint's first weights into the page cache while torch is still being imported."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from threading import Event, Thread

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import CheckpointError

_PIECE_BYTES = 16 << 20
_MOST_PIECES = 256  # more might push the first ones out again


@contextmanager
def reading_ahead(checkpoint: Checkpoint) -> Iterator[None]:
    """For the length of the block. A hub model's shards may not be on disk yet, and are left."""
    done = Event()

    def read() -> None:
        with suppress(CheckpointError):  # the real read will report it
            for piece in islice(_pieces(checkpoint), _MOST_PIECES):
                if done.is_set():
                    return
                checkpoint.files.read(*piece)

    if checkpoint.files.revision is None:
        Thread(target=read, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _pieces(checkpoint: Checkpoint) -> Iterator[tuple[str, int, int]]:
    """The embeddings come first, and then the layers in order."""

    def layer(name: str) -> int:
        return int(number[1]) if (number := re.search(r"\.(\d+)\.", name)) else -1

    for name in sorted(checkpoint.weights, key=layer):
        tensor = checkpoint.weights[name]
        for start in range(tensor.start, tensor.end, _PIECE_BYTES):
            yield str(tensor.origin), start, min(_PIECE_BYTES, tensor.end - start)
