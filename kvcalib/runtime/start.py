"""The boundary between a command's preflight and its model: torch is first imported here."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from kvcalib.checkpoint.contents import Checkpoint, gc_paused
from kvcalib.options import CalibrateOptions, RunOptions

from .ranks import Ranks
from .read_ahead import reading_ahead

if TYPE_CHECKING:
    from .compute import Compute


@contextmanager
def starting_device(
    checkpoint: Checkpoint, options: RunOptions, ranks: Ranks
) -> Iterator["Compute"]:
    """Import the model's stage inside the block: CUDA starts while transformers is imported.

    Only the leader prints, so a device that fails on any rank raises on all.
    """
    is_dry = isinstance(options, CalibrateOptions) and options.dry_run
    must_import = "transformers" not in sys.modules
    reading = reading_ahead(checkpoint) if must_import and not is_dry else nullcontext()
    with gc_paused(), reading, ThreadPoolExecutor(1) as pool:
        from .compute import choose_compute, start_device

        choice = (checkpoint, options.device, options.dtype, ranks.local_rank)
        compute = ranks.gather(choose_compute, *choice)[ranks.rank]
        started = pool.submit(start_device, compute)
        try:
            yield compute
        except Exception:
            started.result()  # a broken device may well be what broke the import
            raise
    ranks.gather(started.result)
