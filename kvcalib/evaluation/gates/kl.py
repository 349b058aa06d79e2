"""The gates on the KL: of the weights, of the whole text, and of its worst parts."""

from collections.abc import Iterator

from kvcalib.findings import Code, Finding
from kvcalib.results import KindQuality, Observation, PositionQuality, Quality

from .fixes import Fixes

CACHE_KL_CODES = {Code.HIGH_KL, Code.HIGH_DECODE_KL, Code.HIGH_POSITION_KL, Code.HIGH_KIND_KL}


def judge_kl(quality: Quality, fixes: Fixes, *, layers_pass: bool) -> Iterator[Finding]:
    limit = quality.max_kl
    above = f"nats a token, above the limit of {limit:g}."
    fix = fixes.high_kl if layers_pass else "Fix the layer errors first."

    def weights_cost(opening: str, kl: float) -> Finding:
        message = (
            f"{opening} a 16-bit cache, the KL from the reference is already {kl:.3g} {above} "
            "That is the weights' cost, not the cache's."
        )
        return Code.HIGH_WEIGHTS_KL.finding(message, fixes.high_weights_kl)

    if quality.kl_weights is not None and not quality.kl_weights <= limit:
        yield weights_cost("With", quality.kl_weights)
        if quality.kl_cache is not None and not quality.kl_cache <= limit:
            message = (
                f"The {fixes.cache_name} cache by itself has a KL of {quality.kl_cache:.3g} {above}"
            )
            yield Code.HIGH_KL.finding(message, fix)
    elif not (quality.kl <= limit and quality.kl_decode <= limit):
        for code, phase, kl in (
            (Code.HIGH_KL, "prefill", quality.kl),
            (Code.HIGH_DECODE_KL, "decode", quality.kl_decode),
        ):
            if not kl <= limit:
                yield code.finding(f"In {phase}, the KL is {kl:.3g} {above}", fix)
    else:
        for code, where, part in bad_parts(quality):
            if part.kl_weights is not None and not part.kl_weights <= limit:
                yield weights_cost(f"{where}, with", part.kl_weights)
            else:
                yield code.finding(f"{where}, {both_phases(part)} {above}", fix)


def bad_parts(
    quality: Quality | Observation,
) -> Iterator[tuple[Code, str, PositionQuality | KindQuality]]:
    for band in quality.bad_positions:
        yield Code.HIGH_POSITION_KL, f"At positions {band.start:,} to {band.end - 1:,}", band
    for kind in quality.bad_kinds:
        yield Code.HIGH_KIND_KL, f"On {kind.kind}", kind


def both_phases(part: PositionQuality | KindQuality) -> str:
    if part.kl_decode <= part.kl:
        return f"the KL is {part.kl:.3g}"
    return f"the KL is {part.kl:.3g} in prefill and, in decode, {part.kl_decode:.3g}"
