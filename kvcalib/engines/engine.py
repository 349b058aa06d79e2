"""What is asked of an engine model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.errors import OptionError
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales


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
class Engine:
    """`side_files` gives any JSON files that the engine needs beside a written checkpoint."""

    name: str
    predict: Callable[[Checkpoint, Launch], Prediction]
    side_files: Callable[[Checkpoint, Sequence[LayerScales]], dict[str, Json]] = lambda *_: {}


def model_argument(checkpoint: Checkpoint) -> str:
    """The checkpoint's name in a serve command, where it must not pass for a flag."""
    return f"./{checkpoint.name}" if checkpoint.name.startswith("-") else checkpoint.name
