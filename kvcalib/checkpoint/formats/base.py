"""What every format provides, and where a config keeps its quantisation block."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.edit import with_documents
from kvcalib.checkpoint.names import Spelling

_PLACES = (
    ("quantization_config",),
    ("text_config", "quantization_config"),
    ("compression_config",),
)


@dataclass(frozen=True)
class Format:
    """`spellings` are the tensor names to try, the format's own first.

    `declarations` says, for each file that could, whether it declares an fp8 cache.
    `declare(checkpoint, per_head)` adds that declaration and keeps every other key.
    `transformers_fault` says why transformers would load it wrongly under the given names, if so.
    """

    name: str
    spellings: tuple[Spelling, ...]
    declarations: Callable[[Checkpoint], dict[str, bool]]
    declare: Callable[[Checkpoint, bool], Checkpoint]
    transformers_fault: Callable[[Checkpoint, Sequence[Spelling]], str | None] = lambda *_: None


def quantization_config(config: Mapping[str, Any]) -> Json | None:
    place = _place(config)
    return _at(config, place) if place else None


def with_quantization_config(checkpoint: Checkpoint, block: Json | None) -> Checkpoint:
    """Replace the block where it stands, or add one at the top level; None removes it."""
    config = deepcopy(checkpoint.config)
    *parents, key = _place(config) or _PLACES[0]
    holder = config[parents[0]] if parents else config
    if block is None:
        holder.pop(key, None)
    else:
        holder[key] = block
    return with_documents(checkpoint, {filenames.CONFIG: config})


def is_fp8_scheme(scheme: object) -> bool:
    """Whether a `kv_cache_scheme` object means an 8-bit float cache."""
    return isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _place(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    return next((place for place in _PLACES if _at(config, place) is not None), None)


def _at(node: Any, place: tuple[str, ...]) -> Json | None:
    for key in place:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
