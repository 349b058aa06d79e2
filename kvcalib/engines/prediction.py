"""What is asked of an engine model, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..checkpoint.contents import Checkpoint, Json
from ..dtypes import CacheDtype
from ..errors import OptionError
from ..report.findings import Finding
from ..scales import LayerScales

# How scales could reach this engine, given the architecture and weight format at hand:
#   tensors    from the checkpoint, under the right names and config
#   side-file  only from a file named on the command line
#   ignored    not at all, for this architecture or backend: it runs at 1.0
#   ruled-out  not at all, because of the weight format
Intake = Literal["tensors", "side-file", "ignored", "ruled-out"]


@dataclass(frozen=True)
class Launch:
    """The user's flags. None leaves the choice to the engine model and its serve command."""

    version: str | None = None
    kv_cache_dtype: str | None = None
    backend: str | None = None
    tp: int = 1

    def __post_init__(self) -> None:
        if self.tp < 1:
            raise OptionError(f"--tp is {self.tp}.", "Give a number of ranks, 1 or more.")


@dataclass(frozen=True)
class Prediction:
    """What `serve_command` does.

    `layers` holds the values in use after the engine's renaming, fallbacks and reductions, by KV
    head across all ranks. It is empty if the checkpoint does not load. `basis` says whether this
    case was checked against a run of the engine or rests on reading its source. `findings` are
    those particular to the engine; `audit` adds the ones that all engines share.
    """

    engine: str
    version: str
    loads: bool
    kv_cache_dtype: CacheDtype
    serve_command: str
    layers: tuple[LayerScales, ...]
    backend: str
    basis: Literal["run", "source"]
    intake: Intake
    reads_q_scale: bool
    fp8_query_in_prefill: bool
    fp8_query_in_decode: bool
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Engine:
    """`side_files` gives any JSON files that the engine needs beside a written checkpoint."""

    name: str
    predict: Callable[[Checkpoint, Launch], Prediction]
    side_files: Callable[[Checkpoint, Sequence[LayerScales]], dict[str, Json]] = lambda *_: {}


def model_argument(checkpoint: Checkpoint) -> str:
    """The checkpoint's name in a serve command, where it must not pass for a flag."""
    return f"./{checkpoint.name}" if checkpoint.name.startswith("-") else checkpoint.name
