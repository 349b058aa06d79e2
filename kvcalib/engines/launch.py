"""An engine as kvcalib models it, and the launch that it is asked about."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.errors import OptionError
from kvcalib.findings import spans
from kvcalib.prediction import Prediction
from kvcalib.scales import LayerScales
from kvcalib.serve_command import HasFlags, LineFlag, ServeCommand

from .parser import Parser

TITLES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
LENGTH_FLAGS = {"vllm": "--max-model-len", "sglang": "--context-length", "trtllm": "--max_seq_len"}
OVERRIDE_FLAGS = {"vllm": "--hf-overrides", "sglang": "--json-model-override-args"}
SKIP_FLAG = "--kv-cache-dtype-skip-layers"  # only vLLM can leave some caches in 16 bits
CORRECT_LINE = "Correct the launch line."
AUTO_LENGTH = -1  # vLLM: as much of the model's context as memory holds


class LaunchLine(NamedTuple):
    """The flags that `Launch` has no field for.

    `unmodelled` names those that may bear on the cache or the length. `skip_types` are the skipped
    layers that are not given by number.
    """

    flags: tuple[LineFlag, ...]
    unmodelled: tuple[str, ...]
    skip_types: tuple[str, ...]
    revision: str | None
    typed: tuple[LineFlag, ...] = ()  # every flag, as the engine's parser would get it
    max_length: int | None = None  # the line's own, where `Launch` may have that of --context


@dataclass(frozen=True)
class Launch(HasFlags):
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
    gpu: str = "auto"  # this machine's: `predict_all` settles it before an engine is asked
    observing: bool = False  # the engine will be started, and may know flags that kvcalib does not

    def __post_init__(self) -> None:
        if self.tp < 1:
            raise OptionError(f"--tp is {self.tp}.", "Give a number of ranks, 1 or more.")

    @property
    def fixed_length(self) -> int | None:
        """`max_length`, unless the engine is left to choose."""
        return None if self.max_length == AUTO_LENGTH else self.max_length

    @property
    def skip_types(self) -> tuple[str, ...]:
        return self.line.skip_types if self.line else ()

    @property
    def flags(self) -> tuple[LineFlag, ...]:  # type: ignore[override]
        """The line's other flags."""
        return self.line.flags if self.line else ()

    def command(
        self, program: str, checkpoint: Checkpoint, flags: Mapping[str, object]
    ) -> ServeCommand:
        """The judged commit, then `flags`, then the rest of the line."""
        name = checkpoint.name  # it must not pass for a flag
        bare = ServeCommand(tuple(program.split()), f"./{name}" if name.startswith("-") else name)
        own = bare.with_flags({"--revision": hub_commit(checkpoint), **flags})
        return replace(own, flags=(*own.flags, *self.flags))


@dataclass(frozen=True)
class Engine:
    """One release of an engine. `version` is None if the model is tied to no release.

    `side_files` gives any JSON files that the engine needs beside a written checkpoint.
    """

    name: str
    version: str | None
    predict: Callable[[Checkpoint, Launch], Prediction]
    side_files: Callable[[Checkpoint, Sequence[LayerScales]], dict[str, Json]] = lambda *_: {}
    parser: Parser = field(default_factory=Parser)


def hub_commit(checkpoint: Checkpoint) -> str | None:
    """The commit that was judged. A planned output reads its source's files, but is a folder."""
    commit = checkpoint.files.revision
    return commit if commit and checkpoint.name == checkpoint.files.name else None


def is_release(version: str, modelled: str | None) -> bool:
    """A patch release counts as its minor one."""
    return modelled is not None and minor_of(version) == minor_of(modelled)


def minor_of(version: str) -> tuple[int, ...]:
    """Empty for anything but a published release: a nightly build may be far from any."""
    number = re.fullmatch(r"v?(\d{1,6})\.(\d{1,6})(\.\d+)*(\.post\d+)?(\+.*)?", version)
    return (int(number[1]), int(number[2])) if number else ()


def can_skip(prediction: Prediction) -> bool:
    """Whether skipping layers is sound advice for this launch."""
    return prediction.engine == "vllm" and not prediction.misreads_skipped_layers


def layers_to_skip(engine: str, decoder: Decoder, wanted: Collection[int]) -> tuple[int, ...]:
    """The layers that --skip-layer names, checked, and any that share their caches."""
    if not wanted:
        return ()
    if engine != "vllm":
        raise OptionError(f"{engine} cannot skip layers.", "Drop --skip-layer.")
    skipped = _with_shared_caches(decoder, wanted)
    if len(skipped) == len(decoder.attention):
        raise OptionError("--skip-layer leaves no fp8 cache to check.", "Skip fewer layers.")
    return skipped


def skipping(prediction: Prediction, decoder: Decoder, layers: Iterable[int]) -> Prediction:
    """The same launch with more layers skipped, for a search. A user's own gets `static_check`."""
    if not can_skip(prediction):
        raise OptionError(
            f"{prediction.engine} cannot skip layers on {prediction.backend}.", "Drop --skip-layer."
        )
    skipped = _with_shared_caches(decoder, {*layers, *prediction.skip_layers})
    numbered = (layer for layer in skipped if layer not in prediction.skipped_by_type)
    return replace(
        prediction,
        layers=tuple(scales for scales in prediction.layers if scales.layer not in skipped),
        skip_layers=skipped,
        command=prediction.command.with_flags({SKIP_FLAG: (*prediction.skip_types, *numbered)}),
        capacity=None,
    )


def _with_shared_caches(decoder: Decoder, wanted: Collection[int]) -> tuple[int, ...]:
    if unknown := set(wanted) - set(decoder.attention):
        raise OptionError(
            f"There is no cache to skip in layer {spans(unknown)}.",
            f"Choose from {spans(decoder.attention)}.",
        )
    owner = {layer: decoder.kv_sharing.get(layer, layer) for layer in decoder.attention}
    owners = {owner[layer] for layer in wanted}
    return tuple(layer for layer in decoder.attention if owner[layer] in owners)
