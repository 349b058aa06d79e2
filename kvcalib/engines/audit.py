"""Checks that hold for every engine: the scales as stored, then stored against really used."""

import math
from collections.abc import Iterator

from ..checkpoint import filenames
from ..checkpoint.contents import Checkpoint, StoredScale
from ..checkpoint.formats import format_of, quant_method
from ..checkpoint.names import Kind
from ..report.findings import Finding
from ..scales import LayerScales
from .prediction import Prediction

RECALIBRATE = "Run `kvcalib calibrate` on this checkpoint."
REPAIR = "Run `kvcalib apply` with this checkpoint as both SOURCE and MODEL."
_ROUNDING = 2.0**-8  # some loaders round scales to bfloat16


def stored_scales(checkpoint: Checkpoint, layer: int, kind: Kind) -> list[StoredScale]:
    """The tensors, under any name and in any shard, that are meant as this layer's scale."""
    module = checkpoint.decoder.attention[layer]
    roles = (kind,) if kind == "q" else (kind, "kv")
    return [scale for scale in checkpoint.scales if scale.module == module and scale.role in roles]


def audit_checkpoint(checkpoint: Checkpoint) -> Iterator[Finding]:
    scales = [scale for scale in checkpoint.scales if scale.role in ("q", "k", "v", "kv")]
    for scale in scales:
        if bad := [value for value in scale.values if not 0 < value < math.inf]:
            message = f"{scale.suffix} is {bad[0]:g}; a scale must be finite and positive."
            yield Finding("invalid-scale", "error", message, RECALIBRATE, layer=scale.layer)
    if scales and all(value == 1 for scale in scales for value in scale.values):
        message = "Every scale is exactly 1.0: these are placeholders, not a calibration."
        yield Finding("placeholder-scales", "warning", message, RECALIBRATE)
    for file in sorted({scale.file for scale in scales} - set(checkpoint.listed)):
        message = f"{file} holds scales, but {filenames.INDEX} omits it: engines skip it silently."
        yield Finding("unlisted-shard", "error", message, REPAIR)
    if scales and quant_method(checkpoint) is None:
        message = "There are scale tensors, but no quantization_config to give them a place."
        yield Finding("undeclared-scales", "error", message, REPAIR)
    declarations = own.declarations(checkpoint) if (own := format_of(checkpoint)) else {}
    if len(set(declarations.values())) > 1:
        yes, no = sorted(declarations, key=lambda file: not declarations[file])
        message = f"{yes} declares an fp8 cache and {no} does not; engines differ on which wins."
        yield Finding("config-conflict", "error", message, REPAIR)


def audit_prediction(checkpoint: Checkpoint, prediction: Prediction) -> Iterator[Finding]:
    engine = prediction.engine
    if not prediction.loads:
        return
    if not prediction.kv_cache_dtype.is_fp8:
        message = f"This launch leaves the cache in {prediction.kv_cache_dtype}, not fp8."
        fix = "Drop --kv-cache-dtype from this check, and serve with the command that it prints."
        yield Finding("cache-unquantised", "error", message, fix, engine)
    elif prediction.intake == "tensors":
        if any(scale.role in ("k", "v", "kv") for scale in checkpoint.scales):
            for used in prediction.layers:
                yield from _audit_layer(checkpoint, used, prediction)
        else:
            message = "The checkpoint has no KV scales: the fp8 cache runs at 1.0 in every layer."
            yield Finding("uncalibrated", "error", message, RECALIBRATE, engine)


def _audit_layer(
    checkpoint: Checkpoint, used: LayerScales, prediction: Prediction
) -> Iterator[Finding]:
    engine, layer = prediction.engine, used.layer
    kinds: tuple[Kind, ...] = ("k",) if checkpoint.decoder.is_mla else ("k", "v")
    for kind in kinds:
        stored = stored_scales(checkpoint, layer, kind)
        values = used.of(kind)
        outcome = "uses 1.0" if set(values) == {1.0} else "uses another value in its place"
        if not stored:
            outcome = "uses k_scale for V" if values == used.k_scale != (1.0,) else outcome
            message = f"{kind}_scale is missing, so {engine} {outcome}."
            yield Finding("missing-scale", "error", message, RECALIBRATE, engine, layer)
        elif not any(_same(scale.values, values) for scale in stored):
            message = f"{engine} does not load {stored[0].suffix}, and {outcome}."
            yield Finding("scale-dropped", "error", message, REPAIR, engine, layer)


def _same(stored: tuple[float, ...], used: tuple[float, ...]) -> bool:
    if not all(0 < value < math.inf for value in stored):
        return True  # already reported as invalid
    pairs = zip(stored * len(used) if len(stored) == 1 else stored, used, strict=False)
    return len(stored) in (1, len(used)) and all(
        math.isclose(a, b, rel_tol=_ROUNDING) for a, b in pairs
    )
