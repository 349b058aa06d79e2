"""What `calibrate` and `verify` need in order to run a model. Importing this imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from .checkpoint.contents import Checkpoint
from .data.encode import Encoder
from .data.rows import Rows
from .model.compute import choose_compute, expected_time, within_memory
from .model.runner import Runner
from .progress import Note, Progress
from .ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    runner: Runner
    encoder: Encoder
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
        compute = choose_compute(checkpoint, device, dtype, ranks.local_rank)
        runner = Runner(checkpoint, compute, trust_remote_code)
        return Job(runner, Encoder(checkpoint, trust_remote_code), ranks, progress)

    def on(self, checkpoint: Checkpoint) -> "Job":
        """The same job on another copy of the model."""
        runner = Runner(checkpoint, self.runner.compute, self.encoder.trust_remote_code)
        return replace(self, runner=runner)

    @property
    def on_gpu(self) -> bool:
        return self.runner.compute.on_gpu

    @property
    def precision(self) -> str:
        return str(self.runner.compute.dtype).removeprefix("torch.")

    def announce(self, doing: str, rows: Rows, passes: int) -> None:
        compute, work = self.runner.compute, rows.tokens * passes // self.ranks.size
        time = expected_time(self.runner.checkpoint, compute, work)
        self.progress(Note(f"{doing} on {rows}, in {self.precision} on {compute.device}: {time}."))

    def within_memory(self, work: Callable[[int], T]) -> T:
        width = self.runner.checkpoint.decoder.hidden_size
        return within_memory(self.runner.compute, width, self.progress, work)

    def on_every_rank(self, work: Callable[[int], T]) -> list[T]:
        """Call `work(batch_tokens)` on each rank, with batches that fit its memory."""
        return self.ranks.gather(lambda: self.within_memory(work))
