"""What `calibrate` and `verify` need in order to run a model."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.gc_pause import gc_paused
from kvcalib.progress import Note, Progress

from .ranks import Ranks

if TYPE_CHECKING:
    from kvcalib.data.encode import Encoder
    from kvcalib.data.rows import Rows

    from .runner import Runner

T = TypeVar("T")

_EFFICIENCY = 0.6  # of the rate of one large product, over a whole model


@dataclass(frozen=True)
class Job:
    runner: "Runner"
    encoder: "Encoder"
    ranks: Ranks
    progress: Progress

    @staticmethod
    def start(
        checkpoint: Checkpoint,
        device: str,
        dtype: str,
        trust_remote_code: bool,
        ranks: Ranks,
        progress: Progress,
    ) -> "Job":
        """torch and transformers are imported here, once every cheap check has passed."""
        with gc_paused(), ThreadPoolExecutor(1) as pool:
            from kvcalib.data.encode import Encoder

            from .compute import choose_compute, multiply_rate

            compute = choose_compute(checkpoint, device, dtype, ranks.local_rank)
            if compute.on_gpu:
                pool.submit(multiply_rate, compute)  # CUDA starts while transformers imports
            from .runner import Runner

            runner = Runner(checkpoint, compute, trust_remote_code)
        return Job(runner, Encoder(checkpoint, trust_remote_code), ranks, progress)

    def on(self, checkpoint: Checkpoint, dtype: str | None = None) -> "Job":
        """The same job on another copy of the model, or in another precision."""
        from .compute import choose_compute
        from .runner import Runner

        compute = choose_compute(
            checkpoint, str(self.runner.compute.device), dtype or self.precision
        )
        return replace(self, runner=Runner(checkpoint, compute, self.encoder.trust_remote_code))

    @property
    def on_gpu(self) -> bool:
        return self.runner.compute.on_gpu

    @property
    def precision(self) -> str:
        return str(self.runner.compute.dtype).removeprefix("torch.")

    def announce(self, doing: str, rows: "Rows", token_passes: float) -> None:
        """Say what is used, and roughly how long the weights' arithmetic on it will take."""
        from .compute import multiply_rate

        compute, tensors = self.runner.compute, self.runner.checkpoint.weights.values()
        work = token_passes * sum(math.prod(tensor.shape) for tensor in tensors) / self.ranks.size
        seconds = work / (_EFFICIENCY * multiply_rate(compute))
        time = "under a minute" if seconds < 60 else f"about {seconds / 60:.0f} min"
        self.progress(Note(f"{doing} on {rows}, in {self.precision} on {compute.device}: {time}."))

    def within_memory(self, work: Callable[[int], T]) -> T:
        from .compute import within_memory

        return within_memory(self.runner.compute, self.runner.bytes_per_token, self.progress, work)

    def on_every_rank(self, work: Callable[[int], T]) -> list[T]:
        """Call `work(batch_tokens)` on each rank, with batches that fit its memory."""
        return self.ranks.gather(lambda: self.within_memory(work))
