"""All that is particular to one engine under `--run`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import TITLES
from kvcalib.findings import Finding
from kvcalib.serve_command import ServeCommand

from .state import CacheNames, EngineState

Settings = dict[str, Any]  # put over the launch line's, by the names in the engine's own arguments


@dataclass(frozen=True)
class Driver:
    """`name` is the engine's package, and child/kvcalib_NAME.py starts it.

    That script gets a job with the line's `flags`, the `settings`, how many tokens are `listed` at
    each step, and whether it `clears_scales`, to run as if the checkpoint had none.
    """

    name: str
    environment: Mapping[str, str]  # keeps it to loopback, and from reporting its use
    to_score: Callable[[Checkpoint], Settings]
    # From what a launch showed to its 16-bit twin, on --reference if that is given.
    in_16_bits: Callable[[EngineState, Checkpoint | None], Settings]
    cache_dtype: CacheNames
    # From a GPU, a backend and a cache: whether Q is fp8 too in prefill, and in decode.
    fp8_query: Callable[[str, str, CacheDtype], tuple[bool, bool]]
    # What its server would stop on, among the flags that the run left out.
    refusals: Callable[[EngineState, Checkpoint, ServeCommand], Iterable[Finding]]
    # Whether a backend uses the scales that the layers hold.
    applies_scales: Callable[[Decoder, str], bool] = lambda decoder, backend: True
    has_q_scale: bool = True

    @property
    def title(self) -> str:
        return TITLES[self.name]
