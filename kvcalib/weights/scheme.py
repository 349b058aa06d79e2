"""What a config says of one module, in terms that every format shares."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import translate
from typing import Any, Literal

from kvcalib.checkpoint.names import PACKED
from kvcalib.errors import CheckpointError, UnreadableWeights

# The rows and columns of an [out, in] matrix that share one scale. None spans the whole axis.
Tile = tuple[int | None, int | None]
PER_TENSOR: Tile = (None, None)
PER_CHANNEL: Tile = (1, None)
BLOCK = 128  # the side of the square tiles that engines multiply in fp8

_PREFIXES = ("language_model.model.", "model.language_model.", "model.")


@dataclass(frozen=True)
class Inputs:
    """How activations are rounded. A dynamic scale spans one token, or `group` of its channels."""

    element: Literal["fp8", "int8"]
    static: bool
    group: int | None = None
    symmetric: bool = True


@dataclass(frozen=True)
class WeightScheme:
    """How one weight is quantised. Each `*scale` names a tensor that is stored beside it.

    The global scale multiplies, or divides if `global_divides`. `reordered` is GPTQ's actorder.
    `unused_tensors` may be stored too, but an H100 does not use them.
    """

    element: Literal["fp8", "int8", "int4-packed", "int8-packed", "nvfp4", "mxfp4", "mxfp8"]
    tile: Tile
    inputs: Inputs | None = None
    scale: str = "weight_scale"
    global_scale: str = ""
    global_divides: bool = False
    symmetric: bool = True
    reordered: bool = False
    unused_tensors: tuple[str, ...] = ()
    input_scale: str = "input_scale"
    layout: Literal["weight", "awq", "gptq", "gptq_v2", "blocks"] = "weight"


# Hopper has no units for the MX formats, so vLLM runs them through Marlin with 16-bit activations.
MXFP4, MXFP8 = WeightScheme("mxfp4", (1, 32)), WeightScheme("mxfp8", (1, 32))

# From a module's name on disk to its scheme, or to None if the config leaves it unquantised.
SchemeLookup = Callable[[str], WeightScheme | None]


def unsupported(what: str) -> UnreadableWeights:
    return UnreadableWeights(f"kvcalib cannot read {what}.")


def setting(block: Any, key: str, kind: type) -> Any:
    """A config's list or object, which is empty if absent or null."""
    value = block.get(key) or kind()
    if not isinstance(value, kind):
        raise _malformed(key, value)
    return value


def sizes(key: str, values: Any, count: int) -> tuple[int, ...]:
    valid = isinstance(values, list) and all(type(v) is int and v > 0 for v in values)
    if not valid or len(values) != count:
        raise _malformed(key, values)
    return tuple(values)


def aliases(module: str) -> list[str]:
    """A config may use a module's name in memory or in the engine, rather than that on disk."""
    parent, _, leaf = module.rpartition(".")
    names = [module, f"{parent}.{PACKED[leaf]}"] if leaf in PACKED else [module]
    own = next((prefix for prefix in _PREFIXES if module.startswith(prefix)), None)
    return names + [p + name.removeprefix(own) for p in _PREFIXES if own for name in names]


def matcher(patterns: Iterable[Any]) -> Callable[[str], bool]:
    """Whether a module matches a `re:` pattern or a glob, or it or a parent is named."""
    names, expressions = set(), []
    for pattern in map(str, patterns):
        if pattern.startswith("re:"):
            expressions.append(compiled(pattern.removeprefix("re:")))
        elif "*" in pattern:
            expressions.append(compiled(translate(pattern)))
        else:
            names.add(pattern)
    lengths = {name.count(".") + 1 for name in names}

    def matches(name: str) -> bool:
        steps = name.split(".")
        spans = (".".join(steps[i : i + n]) for n in lengths for i in range(len(steps) - n + 1))
        return not names.isdisjoint(spans) or any(e.match(name) for e in expressions)

    return lambda module: any(map(matches, set(aliases(module))))


def compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise _malformed("a pattern", expression) from error


def _malformed(key: str, value: object) -> CheckpointError:
    return CheckpointError(
        f"The quantisation config has {value!r} for {key}.", "Correct the config."
    )
