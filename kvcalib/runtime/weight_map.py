"""Match a checkpoint's weights to a model's parameters by name, before any is read.

Names on disk and in memory can differ, and experts may be stored apart and used fused:
transformers' own conversion rules settle both. Left to itself, transformers would fill a missing
weight at random, and skip one that it cannot place.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.names import DOWN, GATE, GATE_UP, UP
from kvcalib.errors import CHECK_SHARDS, MATCH_CONFIG, CheckpointError
from kvcalib.findings import OBSERVE

# Constants that older exports saved, and that today's models compute.
_LEGACY_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_EXPERT_LINEAR = re.compile(r"(?P<experts>.*\.experts)\.(?P<n>\d+)\.(?P<linear>\w+)\.(?P<kind>\w+)")
# Each Linear's stack, its place in there, and how many share that stack.
_STACKS = {GATE: (GATE_UP, 0, 2), UP: (GATE_UP, 1, 2), GATE_UP: (GATE_UP, 0, 1), DOWN: (DOWN, 0, 1)}


@dataclass(frozen=True)
class Slot:
    """One expert's matrix is the `order`-th of `count` equal slices, along `dim`, of its block.

    A `transposed` block is [in, out]. The slices of an `interleaved` one alternate row by row.
    """

    expert: int
    order: int
    count: int
    dim: int
    transposed: bool = False
    interleaved: bool = False

    def of(self, fused: Tensor) -> Tensor:
        block = fused[self.expert]
        block = block.T if self.transposed else block
        if self.interleaved:
            return block[self.order :: self.count]
        return block.chunk(self.count, self.dim)[self.order]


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

    def in_stack(name: str) -> Place | None:
        """Quantisers save one Linear an expert, even where transformers knows only the stacks."""
        match = _EXPERT_LINEAR.fullmatch(name)
        if not match or match["linear"] not in _STACKS:
            return None
        stack, order, count = _STACKS[match["linear"]]
        gate_up, down = (place(f"{match['experts']}.{each}").target for each in (GATE_UP, DOWN))
        if not {gate_up, down} <= expected.keys():
            return None
        target, is_bias = gate_up if stack == GATE_UP else down, match["kind"] == "bias"
        transposed = not is_bias and expected[gate_up].shape[2] == 2 * expected[down].shape[1]
        experts = model.get_submodule(target.rpartition(".")[0])
        interleaved = not getattr(experts, "is_concatenated", True)
        slot = Slot(int(match["n"]), order, count, 0, transposed, interleaved)
        return Place((f"{target}_bias" if is_bias else target,), True, slot)

    places = {name: place(name) for name in names}
    unplaced = (name for name, found in places.items() if found.target not in expected)
    return places | {name: found for name in unplaced if (found := in_stack(name))}


def check_complete(
    checkpoint: Checkpoint,
    model: Any,
    places: Mapping[str, Place],
    needed: Sequence[str],
    is_text: Callable[[str], bool],
) -> None:
    """Each of the `needed` parameters has its weights, and each text weight has a parameter."""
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
        if is_text(places[name].target) or missing
    ]
    if missing and unused:
        raise CheckpointError(
            f"{checkpoint.name} names its weights otherwise than {type(model).__name__} does: it "
            f"has {unused[0]}, and lacks the weight {missing[0]}.",
            f"{MATCH_CONFIG} If it is that one, kvcalib cannot read this layout. {OBSERVE}",
        )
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
