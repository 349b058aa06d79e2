"""The boundary between a command's preflight and its model: torch is first imported here."""

import gc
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
    has_time = "transformers" not in sys.modules and not is_dry
    reading = reading_ahead(checkpoint) if has_time else nullcontext()
    with gc_paused(), reading, ThreadPoolExecutor(1) as pool:
        from .compute import choose_compute, start_device

        choice = (checkpoint, options.device, options.dtype, ranks.local_rank)
        compute = ranks.gather(choose_compute, *choice)[ranks.rank]
        started = pool.submit(start_device, compute)
        try:
            if has_time and compute.on_gpu:
                from .warm_up import warm_up  # Triton comes only with CUDA builds of torch

                pool.submit(warm_up, checkpoint.decoder, compute)
            yield compute
            if has_time:
                _import_model(checkpoint)
        except Exception:
            started.result()  # a broken device may well be what broke the import
            raise
    ranks.gather(started.result)


def _import_model(checkpoint: Checkpoint) -> None:
    """The last of the large imports. What they made then counts as old, without three scans."""
    from kvcalib.data.model_config import library_class

    library_class(checkpoint.decoder.architecture)
    gc.freeze()
    gc.unfreeze()
