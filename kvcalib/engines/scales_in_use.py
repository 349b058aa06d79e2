"""The scales that an engine is predicted to use, held against those that are stored."""

from collections.abc import Iterator

from kvcalib.cache_format import QUERY_FORMAT, CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.findings import Code, Finding, Severity
from kvcalib.prediction import Prediction
from kvcalib.scales import Kind, LayerScales

from .audit import Intended, by_kv_head, cached_kinds, intended_scales, same_scale
from .fixes import DEFAULT_CACHE, RECALIBRATE, REPAIR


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
        name = "fp8" if cache.is_fp8 else cache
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
