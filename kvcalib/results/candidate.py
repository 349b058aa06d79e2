"""One row of `compare`'s table."""

from dataclasses import dataclass, replace
from typing import Literal

from .task import TaskResult


@dataclass(frozen=True)
class Speed:
    """`decode` and `prefill` are times the speed with a 16-bit cache, where that is known.

    From the `benchmark`, they are another model's; `elsewhere` says that it also ran on another
    GPU or backend. From the `engine`, `sequences` prompts of `length` tokens were timed together.
    """

    source: Literal["benchmark", "engine"]
    decode: float | None = None
    prefill: float | None = None
    elsewhere: bool = False
    decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None
    sequences: int | None = None
    length: int | None = None

    def against(self, in_16_bits: "Speed") -> "Speed":
        def ratio(ours: float | None, theirs: float | None) -> float | None:
            return ours / theirs if ours and theirs else None

        return replace(
            self,
            decode=ratio(self.decode_tokens_per_second, in_16_bits.decode_tokens_per_second),
            prefill=ratio(self.prefill_tokens_per_second, in_16_bits.prefill_tokens_per_second),
        )


@dataclass(frozen=True)
class Candidate:
    """A cache, and what it costs. The KLs are as in `Quality`.

    `faults` has the code of each error that it got. `serve_command` is None for scale 1.0 in a
    checkpoint that has scales, since no flag sets those aside.
    """

    name: str
    cache: str
    backend: str
    skip_layers: tuple[int, ...]
    kl: float
    kl_interval: tuple[float, float] | None
    kl_decode: float
    max_kl: float
    faults: tuple[str, ...]
    bytes_per_token: int | None
    bytes_per_token_16bit: int | None
    speed: Speed | None
    serve_command: str | None
    guesses: tuple[str, ...] = ()
    tasks: tuple[TaskResult, ...] | None = None
    recommended: bool = False

    @property
    def gain(self) -> float | None:
        """How many times as many tokens fit in the same memory as with 16 bits."""
        if not (self.bytes_per_token and self.bytes_per_token_16bit):
            return None
        return self.bytes_per_token_16bit / self.bytes_per_token

    @property
    def is_eligible(self) -> bool:
        return not self.faults and self.serve_command is not None
