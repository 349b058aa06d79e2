"""The gates on the KL: of the weights, of the whole text, of its worst parts, and in the engine."""

from collections.abc import Iterator

from kvcalib.engines.launch import TITLES
from kvcalib.findings import Code, Finding
from kvcalib.results import KindQuality, Observation, PositionQuality, Quality

from .fixes import Fixes

CACHE_KL_CODES = {Code.HIGH_KL, Code.HIGH_DECODE_KL, Code.HIGH_POSITION_KL, Code.HIGH_KIND_KL}
# The engine may lose this many times what simulation does, plus its 16-bit arithmetic's noise.
_MORE, _NOISE = 1.5, 0.005
_OTHER_BACKEND = "Try another `--backend`, or another release."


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
            cache = fixes.prediction.kv_cache_dtype.short_name
            message = f"The {cache} cache by itself has a KL of {quality.kl_cache:.3g} {above}"
            yield Code.HIGH_KL.finding(message, fix)
    else:
        for code, where, figure, kl_weights in _over_limit(quality):
            if kl_weights is not None and not kl_weights <= limit:
                yield weights_cost(f"{where}, with", kl_weights)
            else:
                yield code.finding(f"{where}, {figure} {above}", fix)


def judge_observation(engine: str, seen: Observation, own: Quality | None) -> Iterator[Finding]:
    """`own` is the measured check of the same scales on the same text, if it could be made."""
    title = TITLES[engine]
    loses_more = own is not None and not (
        seen.kl <= _MORE * own.kl + _NOISE and seen.kl_decode <= _MORE * own.kl_decode + _NOISE
    )
    fix = "A 16-bit cache loses nothing."
    if loses_more:
        fix = f"This cache loses far less in simulation. {_OTHER_BACKEND}"
    elif any(not part.kl_decode <= _MORE * part.kl + _NOISE for part in seen.bad_generations):
        fix = f"It loses far less on the same tokens in a prompt. {_OTHER_BACKEND}"
    elif seen.passing_max_kl:
        fix += f" To accept this loss, add `--max-kl {seen.passing_max_kl:g}`."
    faults = [f"{where}, {figure}" for _, where, figure, _ in _over_limit(seen)]
    if seen.kl <= seen.max_kl and seen.kl_decode <= seen.max_kl:
        faults += [
            f"In long generations, at positions {part.start:,} to {part.end - 1:,}, "
            f"{_both_phases(part)}"
            for part in seen.bad_generations
        ]
    for fault in faults:
        message = f"{fault} nats a token in {title} itself, above the limit of {seen.max_kl:g}."
        yield Code.ENGINE_KL.finding(message, fix, engine)
    if own and loses_more and not faults:
        message = (
            f"{title}'s KL is {seen.kl:.3g} in prefill and {seen.kl_decode:.3g} in decode, where "
            f"simulation gives {own.kl:.3g} and {own.kl_decode:.3g}."
        )
        fix = f"Give `--dtype {seen.dtype}` to compare in the engine's precision. {_OTHER_BACKEND}"
        yield Code.ENGINE_LOSES_MORE.finding(message, fix, engine)
    if seen.is_nonsense:
        message = (
            f"Even with a 16-bit cache, {title}'s perplexity is {seen.reference_perplexity:,.0f}, "
            f"above the {seen.max_perplexity:,.0f} that any model of this text stays under."
        )
        sound = own is not None and not own.is_nonsense
        fix = _OTHER_BACKEND if sound else "Check the weights and the tokenizer."
        yield Code.NONSENSE_MODEL.finding(message, fix, engine, severity="error" if sound else None)


def _over_limit(figures: Quality | Observation) -> Iterator[tuple[Code, str, str, float | None]]:
    """The whole text in either phase or, if that passes, its parts, with the weights' KL there."""
    phases = {
        (Code.HIGH_KL, "prefill"): figures.kl,
        (Code.HIGH_DECODE_KL, "decode"): figures.kl_decode,
    }
    if failed := {phase: kl for phase, kl in phases.items() if not kl <= figures.max_kl}:
        for (code, phase), kl in failed.items():
            yield code, f"In {phase}", f"the KL is {kl:.3g}", None
        return
    for band in figures.bad_positions:
        where = f"At positions {band.start:,} to {band.end - 1:,}"
        yield Code.HIGH_POSITION_KL, where, _both_phases(band), band.kl_weights
    for kind in figures.bad_kinds:
        yield Code.HIGH_KIND_KL, f"On {kind.kind}", _both_phases(kind), kind.kl_weights


def _both_phases(part: PositionQuality | KindQuality) -> str:
    if part.kl_decode <= part.kl:
        return f"the KL is {part.kl:.3g}"
    return f"the KL is {part.kl:.3g} in prefill and, in decode, {part.kl_decode:.3g}"
