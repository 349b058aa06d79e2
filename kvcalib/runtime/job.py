"""A model that is ready to run, with its tokenizer, this process's rank and where progress goes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

import torch

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.encode import Encoder
from kvcalib.data.rows import Row, Rows
from kvcalib.errors import DeviceError, KvcalibError
from kvcalib.progress import Forecast, Note, Progress, silent

from .batches import Batch, make_batches
from .compute import Compute, choose_compute, is_out_of_memory
from .forward import ForwardPass
from .ranks import ALONE, Ranks
from .runner import Runner

P = ParamSpec("P")
T = TypeVar("T")

_SMALLEST_BATCH = 512


@dataclass(frozen=True)
class Job:
    runner: Runner
    encoder: Encoder
    ranks: Ranks
    progress: Forecast
    batch_tokens: int
    expands_latent: bool = False  # the engine caches an MLA model's expanded K and V

    @staticmethod
    def open(
        checkpoint: Checkpoint,
        compute: Compute,
        trust_remote_code: bool = False,
        ranks: Ranks = ALONE,
        progress: Progress = silent,
    ) -> "Job":
        """Builds the model, and reads no weights."""
        runner = Runner(checkpoint, compute, trust_remote_code)
        encoder = Encoder(checkpoint, trust_remote_code)
        forecast = progress if isinstance(progress, Forecast) else Forecast(progress)
        return Job(runner, encoder, ranks, forecast, compute.most_batch_tokens)

    def on(self, checkpoint: Checkpoint, dtype: str | None = None, device: str = "") -> "Job":
        """The same job on another copy of the model, in another precision or on another device."""
        own = self.compute
        compute = choose_compute(checkpoint, device or str(own.device), dtype or own.name)
        return replace(self, runner=Runner(checkpoint, compute, self.encoder.trust_remote_code))

    def alone(self) -> "Job":
        """For work that one rank does without the others."""
        return replace(self, ranks=ALONE)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.runner.checkpoint

    @property
    def compute(self) -> Compute:
        return self.runner.compute

    def announce(self, doing: str, rows: Rows) -> None:
        """Say what is used. The time follows, once a few layers have run."""
        self.progress(Note(f"{doing} on {rows}, in {self.compute.name} on {self.compute.device}."))

    def rehearse(self, work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Time the passes of `work`, which is to come, so that the first estimate covers them.

        Each runs only a few layers and gives no logits. A fault is left for the real run to meet.
        """
        if self.progress.may_rehearse:
            with self.progress.rehearsal(), suppress(KvcalibError):
                work(*args, **kwargs)

    def batches(self, rows: Sequence[Row], positions: Sequence[Row] | None = None) -> list[Batch]:
        return make_batches(rows, self.batch_tokens, positions)

    @contextmanager
    def forward(
        self,
        batches: Sequence[Batch],
        streams: Sequence[Hashable] = (None,),
        *,
        stage: str,
        logits: bool = False,
    ) -> Iterator[ForwardPass]:
        """Start a pass. Call this under `within_memory` or `on_every_rank`."""
        with ExitStack() as cleanup:
            forward = ForwardPass(
                self.runner, stage, self.progress, logits, cleanup, self.expands_latent
            )
            if batches:  # there may be more ranks than rows
                forward.embed(batches, streams, self.batch_tokens, self.ranks.local_size)
            yield forward

    def within_memory(
        self, work: Callable[Concatenate["Job", P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(job, ...)`, and start it again with smaller batches if memory runs out."""
        runner = self.runner
        batch_tokens = self.compute.batch_tokens(runner.bytes_per_token, runner.resident_bytes)
        while True:
            try:
                return work(replace(self, batch_tokens=batch_tokens), *args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if batch_tokens <= _SMALLEST_BATCH:
                    raise DeviceError(
                        f"Out of memory on {self.compute.device}, even with the smallest batches.",
                        "Lower --max-length, free the device, or use one with more memory.",
                    ) from None
            batch_tokens //= 4
            note = f"Out of memory: starting again with batches of {batch_tokens:,} tokens."
            self.progress(Note(note))
            if self.compute.on_gpu:
                torch.cuda.empty_cache()

    def on_every_rank(
        self, work: Callable[Concatenate["Job", P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Each rank's result of `within_memory`. Only the rank that reports rehearses."""
        if self.progress.is_rehearsing:
            return [self.within_memory(work, *args, **kwargs)]
        return self.ranks.gather(lambda: self.within_memory(work, *args, **kwargs))
