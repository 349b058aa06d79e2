"""The boundary between a command's preflight and its model: torch is first imported here."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.gc_pause import gc_paused
from kvcalib.options import RunOptions

from .ranks import Ranks

if TYPE_CHECKING:
    from .compute import Compute


@contextmanager
def starting_device(
    checkpoint: Checkpoint, options: RunOptions, ranks: Ranks
) -> Iterator["Compute"]:
    """Import the model's stage inside the block: CUDA starts while transformers is imported."""
    with gc_paused(), ThreadPoolExecutor(1) as pool:
        from .compute import choose_compute, start_device

        compute = choose_compute(checkpoint, options.device, options.dtype, ranks.local_rank)
        started = pool.submit(start_device, compute)
        yield compute
    started.result()
