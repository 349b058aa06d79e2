"""Faults of the scales as they are stored, whichever engine loads them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.formats import other_cache_format, quant_method
from kvcalib.checkpoint.record import vouched_scales
from kvcalib.findings import Code, Finding
from kvcalib.scales import Kind, LayerScales

from .fixes import RECALIBRATE, REPAIR

Intended = dict[tuple[int, Kind], list[StoredScale]]
_KINDS_OF_ROLE: dict[str, tuple[Kind, ...]] = {
    "q": ("q",),
    "k": ("k",),
    "v": ("v",),
    "kv": ("k", "v"),
}
# Some loaders round scales to the model's dtype: allow bfloat16's precision and float16's
# smallest step.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.0**-8, 2.0**-25


def intended_scales(checkpoint: Checkpoint) -> Intended:
    """The tensors, under any name, that are meant as each layer's q, k and v scale.

    A tensor in a shard that the index omits counts only where no listed one does.
    """
    listed: Intended = defaultdict(list)
    unlisted: Intended = defaultdict(list)
    for scale in checkpoint.scales:
        if checkpoint.decoder.owns(scale):
            found = listed if scale.file in checkpoint.listed else unlisted
            for kind in _KINDS_OF_ROLE.get(scale.role, ()):
                found[scale.layer, kind].append(scale)
    return dict(sorted((unlisted | listed).items()))


def cached_kinds(decoder: Decoder, expands_latent: bool = False) -> tuple[Kind, ...]:
    """MLA caches one latent vector, under k_scale."""
    return ("k",) if decoder.is_mla and not expands_latent else ("k", "v")


def by_kv_head(scale: StoredScale, decoder: Decoder) -> tuple[float, ...]:
    """Q is stored per query head, and used as the maximum over each KV head's group."""
    values, group = scale.values, max(decoder.num_heads // decoder.num_kv_heads, 1)
    if scale.role != "q" or len(values) != decoder.num_heads:
        return values
    return tuple(max(values[start : start + group]) for start in range(0, len(values), group))


def audit_checkpoint(checkpoint: Checkpoint) -> Iterator[Finding]:
    intended = intended_scales(checkpoint)
    yield from audit_values(checkpoint, intended)
    yield from _audit_placeholders(checkpoint, intended)
    yield from _audit_files(checkpoint, intended)
    yield from _audit_drafts(checkpoint)


def audit_values(checkpoint: Checkpoint, intended: Intended) -> Iterator[Finding]:
    """Faults of the numbers themselves, which no renaming repairs."""
    decoder = checkpoint.decoder
    if other := other_cache_format(checkpoint):
        message = f"The config declares a cache of another format ({other}), whose scales differ."
        yield Code.OTHER_CACHE_FORMAT.finding(message, RECALIBRATE)
    for scale in dict.fromkeys(scale for scales in intended.values() for scale in scales):
        if bad := [value for value in scale.values if not 0 < value < math.inf]:
            message = f"{scale.suffix} is {bad[0]:g}; a scale must be finite and positive."
            yield Code.INVALID_SCALE.finding(message, RECALIBRATE, layer=scale.layer)
        heads = decoder.num_heads if scale.role == "q" else decoder.num_kv_heads
        if len(scale.values) not in (1, heads) and (decoder.uniform_heads or not scale.values):
            per = "query" if scale.role == "q" else "KV"
            message = (
                f"{scale.suffix} has {len(scale.values)} values; it needs one, or {heads} "
                f"(one per {per} head)."
            )
            yield Code.SCALE_SHAPE.finding(message, RECALIBRATE, layer=scale.layer)
    for (layer, kind), scales in intended.items():
        if not all(same_scale(one.values, other.values) for one, other in combinations(scales, 2)):
            places = " and ".join(f"{scale.suffix} in {scale.file}" for scale in scales)
            message = f"{places} disagree on {kind}_scale; the one loaded last wins."
            fix = f"{RECALIBRATE} Or remove the stale tensor."
            yield Code.CONFLICTING_SCALES.finding(message, fix, layer=layer)


def has_whole_scales(checkpoint: Checkpoint) -> bool:
    """Whether every cache has valid scales under some name, so that `apply` can move them."""
    decoder, intended = checkpoint.decoder, intended_scales(checkpoint)
    owners = (layer for layer in decoder.attention if layer not in decoder.kv_sharing)
    present = all((layer, kind) in intended for layer in owners for kind in cached_kinds(decoder))
    return present and not any(audit_values(checkpoint, intended))


def placeholder_layers(
    checkpoint: Checkpoint,
    values: Mapping[int, set[float]],
    stored_as: Callable[[LayerScales], set[float]] = lambda s: {*s.k_scale, *s.v_scale},
) -> list[int]:
    """Layers whose scales are all 1.0, unless kvcalib measured that on these very weights.

    `stored_as` gives the values that a layer's measured scales become in the file at hand.
    """
    at_one = [layer for layer in values if values[layer] == {1.0}]
    measured = vouched_scales(checkpoint) if at_one else {}
    chosen = {layer for layer, scales in measured.items() if stored_as(scales) == {1.0}}
    return [
        layer for layer in at_one if checkpoint.decoder.kv_sharing.get(layer, layer) not in chosen
    ]


def _audit_placeholders(checkpoint: Checkpoint, intended: Intended) -> Iterator[Finding]:
    values: dict[int, set[float]] = defaultdict(set)
    for (layer, kind), scales in intended.items():
        if kind != "q":
            values[layer].update(value for scale in scales for value in scale.values)
    message = "The K and V scales are exactly 1.0: placeholders, not a calibration."
    for layer in placeholder_layers(checkpoint, values):
        yield Code.PLACEHOLDER_SCALES.finding(message, RECALIBRATE, layer=layer)


def _audit_files(checkpoint: Checkpoint, intended: Intended) -> Iterator[Finding]:
    needed = {scale.file for scales in intended.values() for scale in scales}
    names = {scale.tensor.name for scale in checkpoint.scales}
    for file in sorted({scale.file for scale in checkpoint.scales} - set(checkpoint.listed)):
        # An unlisted copy of a weight shard, whose scales all have listed twins, is a backup.
        if file in needed or all(tensor.name in names for tensor in checkpoint.shards[file]):
            message = f"{file} holds scales, but {filenames.INDEX} omits it: engines skip it."
            yield Code.UNLISTED_SHARD.finding(message, REPAIR)
    if intended and quant_method(checkpoint) is None:
        message = "There are scale tensors, but no quantization_config to give them a place."
        yield Code.UNDECLARED_SCALES.finding(message, REPAIR)


def _audit_drafts(checkpoint: Checkpoint) -> Iterator[Finding]:
    for module in checkpoint.decoder.draft:
        scales = [scale for scale in checkpoint.scales if scale.module == module]
        usable = [s.role for s in scales if all(0 < value < math.inf for value in s.values)]
        state = (
            "has scales of its own, which are not checked"
            if {"k", "kv"} & set(usable)
            else "has no usable scales, so speculative decoding runs it at 1.0"
        )
        fix = "A draft's scales change how often it is accepted, not the model's answers."
        yield Code.DRAFT_LAYER.finding(f"The draft (MTP) layer {module} {state}.", fix)


def same_scale(one: Sequence[float], other: Sequence[float]) -> bool:
    """Equal up to a loader's rounding. A single value stands for all heads.

    An invalid `one` matches anything, since `audit_values` has a finding for it already.
    """
    if not one or not all(0 < value < math.inf for value in one):
        return True
    one = list(one) * len(other) if len(one) == 1 else one
    return len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=_RELATIVE_ROUNDING, abs_tol=min(_ABSOLUTE_ROUNDING, a / 8))
        for a, b in zip(one, other, strict=True)
    )
