"""Several processes on one job, as torchrun starts them: each runs a share of the rows."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

from kvcalib.errors import KvcalibError
from kvcalib.progress import launched_rank

P = ParamSpec("P")
T = TypeVar("T")

_TIMEOUT = timedelta(hours=6)  # the leader may have a whole checkpoint to download or copy


@dataclass(frozen=True)
class Ranks:
    """Rank 0 is the leader. `exchange` takes each rank's object, and gives all of them to each.

    `local_rank` and `local_size` count the ranks on this node.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    exchange: Callable[[Any], list[Any]] = lambda own: [own]

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: Sequence[T]) -> list[T]:
        """Dealt out in turn."""
        return list(rows[self.rank :: self.size])

    def gather(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Every rank's result of `work`. If it fails on one rank, it raises on all."""
        outcome: T | KvcalibError
        try:
            outcome = work(*args, **kwargs)
        except KvcalibError as error:
            outcome = error
        outcomes = self.exchange(outcome)
        if failure := next((o for o in outcomes if isinstance(o, KvcalibError)), None):
            raise failure
        return outcomes

    def from_leader(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Only the leader does `work`, and all get its result."""
        results: list[Any] = self.gather(lambda: work(*args, **kwargs) if self.leads else None)
        return results[0]  # type: ignore[no-any-return]

    @contextmanager
    def leader_holds(self, context: AbstractContextManager[None]) -> Iterator[None]:
        """Only the leader enters `context`. If it cannot, all ranks raise."""
        with ExitStack() as stack:
            self.from_leader(stack.enter_context, context)
            yield


ALONE = Ranks()


@contextmanager
def joined() -> Iterator[Ranks]:
    """Only small statistics travel, so gloo serves for GPUs too."""
    if launched_rank() is None:
        yield ALONE
        return
    from torch import distributed  # under torchrun alone: a preflight needs no torch

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    size = distributed.get_world_size()

    def exchange(own: Any) -> list[Any]:
        everyone = [None] * size
        distributed.all_gather_object(everyone, own, group)
        return everyone

    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    try:
        yield Ranks(distributed.get_rank(), size, local_rank, local_size, exchange)
    finally:
        distributed.destroy_process_group(group)
        group = None  # only now do its threads end; one that outlives Python aborts the process
