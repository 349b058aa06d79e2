"""An engine as kvcalib models it, and the launch that it is asked about."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.errors import OptionError
from kvcalib.findings import Code, Finding
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales

from .fixes import CHECK_LIVE

TITLES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
LENGTH_FLAGS = {"vllm": "--max-model-len", "sglang": "--context-length", "trtllm": "--max_seq_len"}
AUTO_LENGTH = -1  # vLLM: as much of the model's context as memory holds


class LaunchLine(NamedTuple):
    """The flags that `Launch` has no field for. Nothing here holds a secret.

    `text` spells them for a shell, each after a space. `unmodelled` names those that may bear on
    the cache or the length. `skip_types` are the skipped layers that are not given by number.
    """

    text: str
    values: Mapping[str, tuple[str, ...]]
    unmodelled: tuple[str, ...]
    skip_types: tuple[str, ...]
    revision: str | None


@dataclass(frozen=True)
class Launch:
    """The user's flags. Where one is None, kvcalib chooses, and prints its choice.

    With a `line`, the launch is judged as it stands, and kvcalib chooses nothing.
    """

    version: str | None = None
    kv_cache_dtype: str | None = None
    backend: str | None = None
    tp: int = 1
    skip_layers: tuple[int, ...] = ()  # layers whose cache stays in 16 bits
    trust_remote_code: bool = False
    checked_live: bool = False  # the running server is being checked too
    max_length: int | None = None  # the most tokens that the engine is told to take
    tested_length: int | None = None  # the most that the measured check is told to run
    line: LaunchLine | None = None  # what the fields above do not hold of a launch line
    gpu: str = "h100"
    observing: bool = False  # the engine will be started, and may know flags that kvcalib does not

    def __post_init__(self) -> None:
        if self.tp < 1:
            raise OptionError(f"--tp is {self.tp}.", "Give a number of ranks, 1 or more.")

    @property
    def fixed_length(self) -> int | None:
        """`max_length`, unless the engine is left to choose."""
        return None if self.max_length == AUTO_LENGTH else self.max_length

    @property
    def other_flags(self) -> str:
        """The rest of the launch line, ready to be appended to a command."""
        return self.line.text if self.line else ""

    def values_of(self, flag: str) -> tuple[str, ...] | None:
        """What follows one of those other flags, or None if it is not given."""
        return self.line.values.get(flag) if self.line else None


@dataclass(frozen=True)
class Engine:
    """One release of an engine. `version` is None if the model is tied to no release.

    `side_files` gives any JSON files that the engine needs beside a written checkpoint.
    """

    name: str
    version: str | None
    predict: Callable[[Checkpoint, Launch], Prediction]
    side_files: Callable[[Checkpoint, Sequence[LayerScales]], dict[str, Json]] = lambda *_: {}


def is_release(version: str, modelled: str | None) -> bool:
    """A patch release counts as its minor one."""
    return modelled is not None and minor_of(version) == minor_of(modelled)


def minor_of(version: str) -> tuple[int, ...]:
    """Empty for anything but a published release: a nightly build may be far from any."""
    number = re.fullmatch(r"v?(\d{1,6})\.(\d{1,6})(\.\d+)*(\.post\d+)?(\+.*)?", version)
    return (int(number[1]), int(number[2])) if number else ()


def check_release(engine: str, version: str, modelled: str) -> Iterator[Finding]:
    if not is_release(version, modelled):
        message = (
            f"{TITLES[engine]} {version} is not modelled; this prediction is that of {modelled}."
        )
        fix = f"{CHECK_LIVE} Or serve with {TITLES[engine]} {modelled}."
        yield Code.UNMODELLED_VERSION.finding(message, fix, engine)
