"""The gates on each layer and KV head. A model that attends weakly hides their faults from the KL.

A head is judged by what it does to the layer's output, so an idle one cannot fail.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvcalib.cache_format import E4M3
from kvcalib.findings import Code, Finding, spans
from kvcalib.prediction import Prediction
from kvcalib.results import LayerQuality, Limits, Quality, TensorQuality
from kvcalib.scales import KINDS, Kind, LayerScales

from .fixes import Fixes

# Hopper's fp8 matrix units keep about 14 bits of a sum, so a score is off by this share of it.
_SCORE_PRECISION = 2.0**-13
_MISMATCHES = {"prefill": Code.PREFILL_MISMATCH, "decode": Code.DECODE_MISMATCH}


def judge_layers(quality: Quality, prediction: Prediction, fixes: Fixes) -> Iterator[Finding]:
    limits, scales = quality.limits, prediction.layers
    paired = list(zip(quality.layers, scales, strict=True))
    ranges = [f for pair in paired for f in _judge_ranges(*pair, limits, prediction, fixes)]
    yield from ranges

    huge = []
    for layer in quality.layers:
        misread = _misread_phases(layer, limits)
        if misread and _has_huge_scores(layer, quality):
            huge.append(layer.layer)
        else:
            yield from (_mismatch(layer, *fault) for fault in misread.items())
    message = (
        "The attention scores are so large that the GPU's fp8 matrix units, which keep about 14 "
        "bits of a sum, get them wrong. An engine's fp8 kernel runs on the same units."
    )
    yield from (Code.HUGE_SCORES.finding(message, fixes.spare(huge), layer=n) for n in huge)

    rough = [x.layer for x in quality.layers if not x.attention_error <= limits.attention_error]
    most, cache = limits.attention_error, prediction.kv_cache_dtype.short_name
    message = f"Rounding to {cache} changes the attention output by over {most:.0%}."
    fix = "Fix the scales first." if ranges else fixes.spare(rough)
    yield from (Code.ATTENTION_ERROR.finding(message, fix, layer=n) for n in rough)


def _judge_ranges(
    layer: LayerQuality, scales: LayerScales, limits: Limits, prediction: Prediction, fixes: Fixes
) -> Iterator[Finding]:
    faults: dict[tuple[Code, Kind], list[int]] = defaultdict(list)
    for kind in KINDS:
        # An engine with no q_scale may not clamp Q either.
        overflow = Code.CLIPPING if prediction.overflow_is_nan else None
        if kind == "q" and set(scales.q_scale) == {1.0}:
            overflow = Code.QUERY_OVERFLOW
        for head in layer.heads:
            if (seen := getattr(head, kind)) and (code := _range_fault(seen, overflow, limits)):
                faults[code, kind].append(head.head)
    for (code, kind), heads in faults.items():
        subject = f"{kind.upper()} of {_named(heads, layer)}"
        if code is Code.QUERY_OVERFLOW:
            message = f"{subject} goes beyond {E4M3.largest:g}, since its scale is 1.0."
            fix = fixes.query_overflow
        elif code is Code.CLIPPING:
            message, fix = f"{subject} is clipped: its scale is too small.", fixes.clipping
            if prediction.overflow_is_nan:
                message += " This launch may turn even one such value into NaN."
        else:
            message = f"{subject} underflows: its scale is too large."
            fix = fixes.underflow(getattr(layer, kind), scales.of(kind))
        yield code.finding(message, fix, layer=layer.layer)


def _range_fault(seen: TensorQuality, overflow: Code | None, limits: Limits) -> Code | None:
    """`overflow` is the fault, where a single value beyond the range may give NaN."""
    if overflow and seen.clipped:
        return overflow
    clipped, flushed = seen.clipped / limits.clipped, seen.underflowed / limits.underflowed
    most = limits.range_error if clipped <= 1 and flushed <= 1 else limits.head_effect
    if seen.range_error <= most or not (clipped or flushed):
        return None
    return Code.CLIPPING if clipped > flushed else Code.UNDERFLOW


def _misread_phases(layer: LayerQuality, limits: Limits) -> dict[str, str]:
    """For each phase whose path is off, by how much and where."""
    misread = {}
    for phase, error in (("prefill", layer.prefill_error), ("decode", layer.decode_error)):
        heads = [
            head.head
            for head in layer.heads
            if head.kernel_phase == phase
            and not head.kernel_error <= limits.head_kernel_error
            and not head.kernel_effect <= limits.head_effect
        ]
        if not error <= limits.kernel_error:
            misread[phase] = f"over {limits.kernel_error:.0%}"
        elif heads:
            misread[phase] = f"over {limits.head_kernel_error:.0%}, in {_named(heads, layer)},"
    return misread


def _has_huge_scores(layer: LayerQuality, quality: Quality) -> bool:
    """Whether the GPU's arithmetic alone explains the path's error."""
    explained = layer.largest_score * _SCORE_PRECISION
    on_fp8_units = quality.kernel == "triton" and layer.q is not None
    return on_fp8_units and all(e <= explained for e in (layer.prefill_error, layer.decode_error))


def _mismatch(layer: LayerQuality, phase: str, distance: str) -> Finding:
    message = (
        f"The {phase} path is {distance} away from exact attention on the same fp8 values: it "
        "misreads the cache."
    )
    fix = "The figures of this run cannot be trusted. Compare with `--device cpu`."
    return _MISMATCHES[phase].finding(message, fix, layer=layer.layer)


def _named(heads: Sequence[int], layer: LayerQuality) -> str:
    if len(heads) == len(layer.heads) > 1:
        return "every KV head"
    return f"KV {'heads' if len(heads) > 1 else 'head'} {spans(heads)}"
