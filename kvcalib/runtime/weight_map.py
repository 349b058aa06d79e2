"""Match a checkpoint's weights to a model's parameters by name, before any is read.

Names on disk and in memory can differ, and experts may be stored apart and used fused:
transformers' own conversion rules settle both. Left to itself, transformers would fill a missing
weight at random, and skip one that it cannot place.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import CHECK_SHARDS, CheckpointError

# Constants that older exports saved, and that today's models compute.
_LEGACY_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclass(frozen=True)
class Slot:
    """One expert's matrix is the `order`-th of `count` equal slices, along `dim`, of its block."""

    expert: int
    order: int
    count: int
    dim: int

    def of(self, fused: Tensor) -> Tensor:
        return fused[self.expert].chunk(self.count, self.dim)[self.order]


@dataclass(frozen=True)
class Place:
    """The parameters that a stored weight goes into: several, if it is split on loading."""

    targets: tuple[str, ...]
    converted: bool = False
    slot: Slot | None = None

    @property
    def target(self) -> str:
        return self.targets[0]


def place_weights(
    names: Sequence[str], model: Any, rules: Sequence[Any], expected: Mapping[str, Tensor]
) -> dict[str, Place]:
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def place(name: str) -> Place:
        context = (model.base_model_prefix, expected)
        target, pattern = loading.rename_source_key(name, renamings, converters, *context)
        if target not in expected and name in expected:
            return Place((name,))
        for converter in converters:
            if pattern in converter.source_patterns:
                first = converter.target_patterns[0]
                targets = tuple(target.replace(first, other) for other in converter.target_patterns)
                return Place(targets, True, _slot(name, pattern, converter))
        return Place((target,))

    return {name: place(name) for name in names}


def check_complete(
    checkpoint: Checkpoint, model: Any, places: Mapping[str, Place], needed: Sequence[str]
) -> None:
    """Each of the `needed` parameters has its weights, and each weight has a parameter."""
    expected = model.state_dict()
    found = {target for place in places.values() for target in place.targets}
    ties = model.all_tied_weights_keys.items()
    found |= {key for pair in ties if found.intersection(pair) for key in pair}
    missing = [target for target in needed if target not in found]
    missing += _absent_experts(places, expected)
    ignored = (
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *_LEGACY_BUFFERS,
        *(f"^{re.escape(m.rpartition('.')[0])}\\." for m in checkpoint.decoder.draft),
    )
    unused = [
        name
        for name in _unplaced(places, expected)
        if not any(re.search(p, key) for p in ignored for key in (name, places[name].target))
    ]
    for names, fault in ((missing, "lacks the weight"), (unused, "has the unused weight")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise CheckpointError(
                f"{checkpoint.name} {fault} {names[0]}{more}, going by {type(model).__name__}.",
                CHECK_SHARDS,
            )


def _slot(name: str, pattern: str, converter: Any) -> Slot | None:
    """None unless the rule only stacks the experts, and perhaps joins their gate and up halves."""
    expert = _EXPERT.search(name)
    stack, *rest = converter.operations
    if not expert or type(stack) is not loading.MergeModulelist or stack.dim != 0:
        return None
    sources = converter.source_patterns
    if not rest and len(sources) == len(converter.target_patterns) == 1:
        return Slot(int(expert[0]), 0, 1, 0)
    if [type(step) for step in rest] == [loading.Concatenate] and rest[0].dim > 0:
        return Slot(int(expert[0]), sources.index(pattern), len(sources), rest[0].dim - 1)
    return None


def _absent_experts(places: Mapping[str, Place], expected: Mapping[str, Tensor]) -> Iterator[str]:
    fused: dict[str, dict[int, str]] = defaultdict(dict)
    counts = {}
    for name, place in places.items():
        if place.slot and place.target in expected:
            fused[place.target][place.slot.order] = name
            counts[place.target] = place.slot.count
    for target, examples in fused.items():
        if len(examples) < counts[target]:
            yield f"for part of {target}"
        for example in examples.values():
            names = (_EXPERT.sub(str(expert), example) for expert in range(len(expected[target])))
            yield from (name for name in names if name not in places)


def _unplaced(places: Mapping[str, Place], expected: Mapping[str, Tensor]) -> Iterator[str]:
    """Weights with no parameter, or with one that another weight has taken."""
    fused = {place.target for place in places.values() if place.slot}
    taken = set()
    for name, place in places.items():
        if place.target not in expected:
            usable = False
        elif place.slot:
            usable = place.slot.expert < len(expected[place.target])
        else:
            usable = place.target not in fused
        spot = name if place.converted and not place.slot else (place.target, place.slot)
        if not usable or spot in taken:
            yield name
        taken.add(spot)
