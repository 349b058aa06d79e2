"""Several processes on one job, as torchrun starts them: each runs a share of the rows."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from kvcalib.errors import KvcalibError

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # the leader may have a whole checkpoint to download or copy


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: Sequence[T]) -> list[T]:
        """Dealt out in turn."""
        return list(rows[self.rank :: self.size])

    def gather(self, job: Callable[[], T]) -> list[T]:
        """Every rank's result of `job`. If it fails on one rank, it raises on all."""
        if self.size == 1:
            return [job()]
        import torch.distributed

        outcome: T | KvcalibError
        try:
            outcome = job()
        except KvcalibError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(outcomes, outcome, self.group)
        if failure := next((o for o in outcomes if isinstance(o, KvcalibError)), None):
            raise failure
        return outcomes

    def from_leader(self, job: Callable[[], T]) -> T:
        """Only the leader runs `job`, and all get its result."""
        results: list[Any] = self.gather(job if self.leads else lambda: None)
        return results[0]  # type: ignore[no-any-return]


def launched_rank() -> int | None:
    """This process's rank, if it is one of several that torchrun started."""
    several = os.environ.get("WORLD_SIZE", "1") != "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return int(os.environ["RANK"]) if several else None


@contextmanager
def joined() -> Iterator[Ranks]:
    """Only small statistics travel, so gloo serves for GPUs too."""
    if launched_rank() is None:
        yield Ranks()
        return
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        local_rank = int(os.environ["LOCAL_RANK"])
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), local_rank, group)
    finally:
        distributed.destroy_process_group(group)
