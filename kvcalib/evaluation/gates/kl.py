"""The gates on the KL: of the weights, of the whole text, and of its worst parts."""

from collections.abc import Iterator

from kvcalib.findings import Code, Finding
from kvcalib.results import KindQuality, PositionQuality, Quality

from .fixes import Fixes

CACHE_KL_CODES = {Code.HIGH_KL, Code.HIGH_DECODE_KL, Code.HIGH_POSITION_KL, Code.HIGH_KIND_KL}


def judge_kl(quality: Quality, fixes: Fixes, *, layers_pass: bool) -> Iterator[Finding]:
    limit = quality.max_kl
    above = f"nats a token, above the limit of {limit:g}."
    fix = fixes.high_kl if layers_pass else "Fix the layer errors first."

    if quality.kl_weights is not None and not quality.kl_weights <= limit:
        message = (
            f"With a 16-bit cache, the KL from the reference is already {quality.kl_weights:.3g} "
            f"{above} That is the weights' cost, not the cache's."
        )
        yield Code.HIGH_WEIGHTS_KL.finding(message, fixes.high_weights_kl)
        if quality.kl_cache is not None and not quality.kl_cache <= limit:
            message = f"The fp8 cache by itself has a KL of {quality.kl_cache:.3g} {above}"
            yield Code.HIGH_KL.finding(message, fix)
    elif not (quality.kl <= limit and quality.kl_decode <= limit):
        for code, phase, kl in (
            (Code.HIGH_KL, "prefill", quality.kl),
            (Code.HIGH_DECODE_KL, "decode", quality.kl_decode),
        ):
            if not kl <= limit:
                yield code.finding(f"In {phase}, the KL is {kl:.3g} {above}", fix)
    else:
        for band in quality.bad_positions:
            where = f"At positions {band.start:,} to {band.end - 1:,}"
            yield Code.HIGH_POSITION_KL.finding(f"{where}, {_figure(band)} {above}", fix)
        for kind in quality.bad_kinds:
            yield Code.HIGH_KIND_KL.finding(f"On {kind.kind}, {_figure(kind)} {above}", fix)


def _figure(part: PositionQuality | KindQuality) -> str:
    if part.kl_decode <= part.kl:
        return f"the KL is {part.kl:.3g}"
    return f"the KL is {part.kl:.3g} in prefill and, in decode, {part.kl_decode:.3g}"
