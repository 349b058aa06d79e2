"""Turn measurements into findings. docs/verify.md gives the measurements behind each limit.

Every test is written so that NaN fails it.
"""

from collections.abc import Iterator

from kvcalib.cache_format import E4M3
from kvcalib.findings import Code, Finding, passes
from kvcalib.prediction import Prediction
from kvcalib.results import LayerQuality, Quality
from kvcalib.scales import KINDS

MAX_CLIPPED = 1e-3
MAX_UNDERFLOWED = 0.10
MAX_PATH_ERROR = 0.05
MAX_ATTENTION_ERROR = 0.20

_RECALIBRATE = "Run `kvcalib calibrate` on text like this."
_NO_GAIN = "Calibration gains nothing beyond the noise between rows"
_KEEP_16_BITS = "This launch cannot be given scales: use one that can, or a 16-bit cache."


def judge_quality(quality: Quality, prediction: Prediction, max_kl: float) -> list[Finding]:
    takes_scales = prediction.scale_route in ("tensors", "side-file")
    fix = _RECALIBRATE if takes_scales else _KEEP_16_BITS
    findings = list(_judge_kl(quality, prediction.engine, max_kl))
    for layer, scales in zip(quality.layers, prediction.layers, strict=True):
        findings += _judge_ranges(layer, prediction, set(scales.q_scale) == {1.0}, fix)
        findings += _judge_errors(layer, prediction.engine)
    if not takes_scales:
        findings.append(_unit_scale(quality, prediction.engine, passes(findings)))
    elif passes(findings) and quality.gain_interval:
        findings.append(_gain(quality, prediction.engine))
    return findings


def _judge_kl(quality: Quality, engine: str, limit: float) -> Iterator[Finding]:
    fix = "Fix any layer errors first. Otherwise use a 16-bit cache, or accept it with --max-kl."
    for code, phase, kl in (
        (Code.HIGH_KL, "prefill", quality.kl),
        (Code.HIGH_DECODE_KL, "decode", quality.kl_decode),
    ):
        if not kl <= limit:
            message = f"In {phase}, the KL is {kl:.3g} nats a token, above the limit of {limit:g}."
            yield code.finding(message, fix, engine)


def _judge_ranges(
    layer: LayerQuality, prediction: Prediction, unit_q_scale: bool, fix: str
) -> Iterator[Finding]:
    def error(code: Code, message: str, fix: str) -> Finding:
        return code.finding(message, fix, prediction.engine, layer.layer)

    for kind in KINDS:
        seen = getattr(layer, kind)
        if seen is None:
            continue
        if kind == "q" and unit_q_scale and seen.clipped:
            message = f"Q goes beyond {E4M3.largest:g} and is clipped, since its scale is 1.0."
            keep_q = "Choose a backend that keeps Q in 16 bits."
            yield error(Code.QUERY_OVERFLOW, message, fix if prediction.reads_q_scale else keep_q)
        elif not seen.clipped <= MAX_CLIPPED:
            message = (
                f"Clipping hits over {MAX_CLIPPED:.1%} of {kind.upper()}: its scale is too small."
            )
            yield error(Code.CLIPPING, message, fix)
        if not seen.underflowed <= MAX_UNDERFLOWED:
            message = (
                f"Over {MAX_UNDERFLOWED:.0%} of {kind.upper()} underflows: its scale is too large."
            )
            yield error(Code.UNDERFLOW, message, fix)


def _judge_errors(layer: LayerQuality, engine: str) -> Iterator[Finding]:
    for code, phase, error in (
        (Code.PREFILL_MISMATCH, "prefill", layer.prefill_error),
        (Code.DECODE_MISMATCH, "decode", layer.decode_error),
    ):
        if not error <= MAX_PATH_ERROR:
            message = (
                f"The {phase} path is over {MAX_PATH_ERROR:.0%} away from exact attention on the "
                "same fp8 values: it misreads the cache."
            )
            fix = "The figures of this run cannot be trusted. Compare with --device cpu."
            yield code.finding(message, fix, engine, layer.layer)
    if not layer.attention_error <= MAX_ATTENTION_ERROR:
        message = f"Rounding to fp8 changes the attention output by over {MAX_ATTENTION_ERROR:.0%}."
        fix = "If nothing clips, skip this layer (--skip-layer), or calibrate with --align."
        yield Code.ATTENTION_ERROR.finding(message, fix, engine, layer.layer)


def _unit_scale(quality: Quality, engine: str, safe: bool) -> Finding:
    if safe:
        message = f"Scale 1.0 is safe for this model on this text, at a KL of {quality.kl:.3g}."
        return Code.UNIT_SCALE_SAFE.finding(message, "", engine)
    message = f"Scale 1.0, which {engine} will use, is not safe for this model."
    return Code.UNIT_SCALE_UNSAFE.finding(message, _KEEP_16_BITS, engine)


def _gain(quality: Quality, engine: str) -> Finding:
    figures = f"the KL is {quality.kl:.3g} with these scales and {quality.kl_unscaled:.3g} at 1.0."
    if quality.against_unscaled == "better":
        return Code.GAIN.finding(f"Calibration helps: {figures}", "", engine)
    worse = quality.against_unscaled == "worse"
    verdict = "Scale 1.0 does better on this text" if worse else _NO_GAIN
    message = f"{verdict}: {figures}"
    fix = "The scales still guard against values beyond 448. --align may gain more."
    return Code.NO_GAIN.finding(message, fix, engine)
