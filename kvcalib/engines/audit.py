"""Faults of the scales: as they are stored, and as an engine is predicted to use them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

from kvcalib.cache_format import QUERY_FORMAT, CacheDtype
from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint, StoredScale
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.checkpoint.formats import declares_nvfp4, other_cache_format, quant_method
from kvcalib.checkpoint.record import vouched_scales
from kvcalib.findings import DEFAULT_CACHE, RECALIBRATE, REPAIR, Code, Finding, Remedy, Severity
from kvcalib.prediction import Prediction
from kvcalib.scales import Kind, LayerScales

Intended = dict[tuple[int, Kind], list[StoredScale]]
_KINDS_OF_ROLE: dict[str, tuple[Kind, ...]] = {
    "q": ("q",),
    "k": ("k",),
    "v": ("v",),
    "kv": ("k", "v"),
}
USABLE = "finite and positive, and between 1.1e-19 and 9.2e18 for the engine's arithmetic"
# Some loaders round scales to the model's dtype: allow bfloat16's precision and float16's
# smallest step.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.0**-8, 2.0**-25


def is_usable(scale: float) -> bool:
    """Kernels invert a scale and multiply two together, which must stay within float32's range."""
    return 2.0**-63 <= scale <= 2.0**63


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
    if (other := other_cache_format(checkpoint)) and not declares_nvfp4(checkpoint):
        message = f"The config declares a cache of another format ({other}), whose scales differ."
        yield Code.OTHER_CACHE_FORMAT.finding(message, RECALIBRATE)
    for offset in checkpoint.scales:
        if offset.role == "offset" and any(offset.values) and decoder.owns(offset):
            message = (
                f"{offset.suffix} is the offset of an affine cache, which no engine subtracts: it "
                "stops on that tensor or drops it, and the scales do not suit K and V without it."
            )
            yield Code.OTHER_CACHE_FORMAT.finding(message, RECALIBRATE, layer=offset.layer)
    for scale in dict.fromkeys(scale for scales in intended.values() for scale in scales):
        if bad := [value for value in scale.values if not is_usable(value)]:
            message = f"{scale.suffix} is {bad[0]:g}; a scale must be {USABLE}."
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
            fix = Remedy("calibrate", after="Or remove the stale tensor.")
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
        usable = [s.role for s in scales if all(map(is_usable, s.values))]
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
    if not one or not all(map(is_usable, one)):
        return True
    one = list(one) * len(other) if len(one) == 1 else one
    return len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=_RELATIVE_ROUNDING, abs_tol=min(_ABSOLUTE_ROUNDING, a / 8))
        for a, b in zip(one, other, strict=True)
    )


def audit_prediction(checkpoint: Checkpoint, prediction: Prediction) -> Iterator[Finding]:
    engine, cache = prediction.engine, prediction.kv_cache_dtype
    if prediction.loads and not cache.is_calibrated:
        yield _other_cache(prediction)
        return
    if prediction.loads and cache is CacheDtype.FP8_E5M2:
        message = "An e5m2 cache keeps two mantissa bits, so it rounds twice as coarsely as e4m3."
        yield Code.E5M2_CACHE.finding(message, DEFAULT_CACHE, engine)
    if prediction.scale_route != "tensors":
        return
    intended = intended_scales(checkpoint)
    if any(kind != "q" for _, kind in intended):
        yield from _audit_layers(checkpoint.decoder, intended, prediction)
    elif prediction.loads:
        name = cache.short_name
        message = f"The checkpoint has no KV scales: the {name} cache runs at 1.0 in every layer."
        yield Code.UNCALIBRATED.finding(message, RECALIBRATE, engine)


def _other_cache(prediction: Prediction) -> Finding:
    engine, cache = prediction.engine, prediction.kv_cache_dtype
    if not cache.is_quantised:
        message = f"This launch leaves the cache in {cache}, not fp8."
        return Code.CACHE_UNQUANTISED.finding(message, DEFAULT_CACHE, engine)
    fix = "" if prediction.observed else "To measure what it loses, add `--run`."
    if fix and cache.is_simulated:
        fix = "The measured check says what it loses."
    if cache.scales_itself:
        message = f"The {cache} cache scales itself, and needs no calibration."
        return Code.OTHER_CACHE.finding(message, fix, engine)
    message = f"The {cache} cache reads the checkpoint's scales, which kvcalib does not judge."
    severity: Severity = "info" if prediction.observed else "warning"
    return Code.OTHER_CACHE.finding(message, fix, engine, severity=severity)


def _audit_layers(
    decoder: Decoder, intended: Intended, prediction: Prediction
) -> Iterator[Finding]:
    engine, skipped = prediction.engine, set(prediction.skip_layers)
    kinds = cached_kinds(decoder, prediction.expands_latent)
    in_use = {used.layer: used for used in prediction.layers}
    for layer in decoder.attention:
        if layer in skipped:
            continue
        used = in_use.get(layer)
        for kind in kinds:
            if (layer, kind) not in intended and layer not in decoder.kv_sharing:
                outcome = f", so {engine} {_outcome(used, kind)}" if used else ""
                message = f"{kind}_scale is missing{outcome}."
                yield Code.MISSING_SCALE.finding(message, RECALIBRATE, engine, layer)
        if used is None:
            continue
        queries: tuple[Kind, ...] = ("q",) if prediction.reads_q_scale else ()
        for kind in kinds + queries:
            stored = intended.get((layer, kind), [])
            if stored and not any(
                same_scale(by_kv_head(s, decoder), held.of(kind))
                for s in stored
                for held in (used, used.times(0.5 if prediction.fnuz else 1))
            ):
                message = f"{engine} does not use {stored[0].suffix} as stored: it "
                message += f"{_outcome(used, kind)}."
                yield Code.SCALE_DROPPED.finding(message, REPAIR, engine, layer)
        owner = in_use.get(decoder.kv_sharing.get(layer, layer), used)
        if owner is not used and (used.k_scale, used.v_scale) != (owner.k_scale, owner.v_scale):
            message = (
                f"This layer reads the cache of layer {owner.layer}, but with K or V scales "
                "other than those it was written with."
            )
            yield Code.SHARED_CACHE_MISMATCH.finding(message, REPAIR, engine, layer)
        if queries and (layer, "q") not in intended:
            message = f"There is no q_scale, so {engine} rounds Q to fp8 at 1.0, whatever it logs."
            fix = f"The measured check tests that |Q| stays within {QUERY_FORMAT.largest:g}."
            yield Code.MISSING_Q_SCALE.finding(message, fix, engine, layer)


def _outcome(used: LayerScales, kind: Kind) -> str:
    if set(used.of(kind)) == {1.0}:
        return "uses 1.0"
    if kind == "v" and used.v_scale == used.k_scale:
        return "uses k_scale for V"
    return "uses another value"
