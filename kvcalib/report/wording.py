"""Figures in words, the same on the page and at the terminal."""

import math
import unicodedata
from collections.abc import Iterator, Sequence

from kvcalib.findings import spans
from kvcalib.prediction import Capacity, Prediction
from kvcalib.results import Limits, Observation, Quality

# A label and its text.
Fact = tuple[str, str]


def printable(text: str) -> str:
    """Spell out control codes and bytes that are not UTF-8. Spaces of any width stay."""
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else repr(char)[1:-1]
        for char in text
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float) -> str:
    """Three significant digits, so that a small KL never reads as zero."""
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:#.3g}".removesuffix(".") if value else "0"


def interval(ends: tuple[float, float]) -> str:
    return f"95% interval {figure(ends[0])} to {figure(ends[1])}"


def percent(share: float, decimals: int = 1) -> str:
    """Only a true zero reads as zero."""
    least = 10.0 ** -(decimals + 2)
    if not math.isfinite(share):
        return str(share)
    if share >= 1:
        return f"{share:.0%}" if share < 9.995 else ">999%"
    if 0 < share < least:
        return f"<{least:.{decimals}%}"
    return f"{share:.{decimals}%}" if share else "0"


def limit(share: float) -> str:
    return f"{100 * share:g}%"


def scale(values: Sequence[float]) -> str:
    """One scale, or the least and greatest of a layer's heads."""
    if any(map(math.isnan, values)):
        return "nan"
    low, high = min(values), max(values)
    return f"{low:.4g}" if low == high else f"{low:.3g} to {high:.3g}"


def size(count: float) -> str:
    for unit, power in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= power:
            return f"{count / power:.1f} {unit}"
    return f"{count:.0f} bytes"


def cache(prediction: Prediction) -> str:
    others = {"fp8": prediction.fp8_layers, "16 bits": prediction.skip_layers}
    but = "; ".join(
        f"{name} in layer{'s' * (len(layers) > 1)} {spans(layers)}"
        for name, layers in others.items()
        if layers
    )
    return f"{prediction.kv_cache_dtype.value} cache" + f" ({but})" * bool(but)


def format_name(prediction: Prediction) -> str:
    return "fp8" if prediction.kv_cache_dtype.is_fp8 else prediction.cache_name


def capacity(held: Capacity | None) -> str:
    if held is None:
        return "not known for this cache or this kind of attention"
    over = f", in a sequence of {held.length:,}" if held.has_windows and held.length else ""
    return (
        f"{held.bytes_per_token:,} bytes a token{over}, against {held.bytes_per_token_16bit:,} "
        f"with 16 bits: {held.gain:.2f} times the tokens"
    )


def kl(figures: Quality | Observation) -> str:
    ends = f" ({interval(figures.kl_interval)})" if figures.kl_interval else ""
    return f"{figure(figures.kl)} nats a token{ends}; limit {figures.max_kl:g}"


def simulated(quality: Quality, prediction: Prediction) -> Iterator[Fact]:
    """The measured check's figures, for the terminal, the page and the model card."""
    yield "KL", kl(quality)
    yield "Perplexity", ", ".join(_perplexities(quality, format_name(prediction))) or "not measured"
    yield "Decode KL", f"{figure(quality.kl_decode)}, on the {quality.kernel} kernel"
    if quality.kl_weights is not None and quality.kl_cache is not None:
        weights, cache = figure(quality.kl_weights), figure(quality.kl_cache)
        yield "KL by part", f"{weights} from the weights alone, {cache} from the cache alone"
    yield "KL floor", f"{figure(quality.kl_floor)}, between two runs with a 16-bit cache"
    yield "Top-1", f"{percent(quality.top1_agreement)} agreement"
    unscaled = f"KL {figure(quality.kl_unscaled)}. " if prediction.has_scales else ""
    yield "Scale 1.0", unscaled + gain(quality, prediction)
    yield "Text", text_tested(quality)


def observed(seen: Observation, own: Quality | None) -> Iterator[Fact]:
    """The engine's own figures, beside the simulated ones."""
    prefill, decode = (
        (f"; predicted {figure(x)}" for x in (own.kl, own.kl_decode)) if own else ("", "")
    )
    perplexity, reference = figure(seen.perplexity), figure(seen.reference_perplexity)
    yield "Observed", f"in {seen.dtype} on {seen.gpu}, against the engine with a 16-bit cache"
    yield "KL", kl(seen) + prefill
    yield "Decode KL", f"{figure(seen.kl_decode)} over {counted(seen.decode_steps, 'step')}{decode}"
    generated = counted(seen.generated_tokens, "token")
    yield "Generated", f"{generated} in one batch, at a KL of {figure(seen.kinds[-1].kl_decode)}"
    yield "Perplexity", f"{perplexity}, and {reference} with a 16-bit cache"
    yield "Text", text_tested(seen)


def text_tested(quality: Quality | Observation) -> str:
    """Only `distinct_tokens` are known to be held out."""
    tested = f"{counted(quality.tokens, 'token')} in {counted(quality.rows, 'row')}"
    distinct = f"{quality.distinct_tokens:,} distinct and held out"
    return f"{tested}; {distinct} (minimum {Limits.distinct_tokens:,})"


def _perplexities(quality: Quality, cache: str) -> list[str]:
    """The limit is on the model with a 16-bit cache: it tells a broken model from a bad cache."""
    most = f" (limit {figure(quality.max_perplexity)})"
    other_model = quality.kl_weights is not None
    values = {
        f"in {cache}": quality.perplexity,
        f"with a 16-bit cache{most}": quality.perplexity_16bit,
        "for the reference": quality.reference_perplexity if other_model else None,
    }
    return [f"{figure(value)} {words}" for words, value in values.items() if value is not None]


def gain(quality: Quality, prediction: Prediction) -> str:
    """What the scales do to the KL, against the same checkpoint at scale 1.0."""
    kl, unscaled, ends = quality.kl, quality.kl_unscaled, quality.gain_interval
    if prediction.kv_cache_dtype.scales_itself:
        return "This cache works out its own scales, and reads none from the checkpoint."
    if not prediction.has_scales:
        return "The engine uses no calibrated scale: these figures are for scale 1.0."
    if not math.isfinite(kl):
        return "The KL is not finite, so no gain can be given."
    if not math.isfinite(unscaled):
        return "At scale 1.0 the KL is not finite: this model needs its scales."
    if ends is None:
        return "There are too few rows to tell a gain over scale 1.0 from noise."
    evidence = f"The gain is {figure(unscaled - kl)} ({interval(ends)})."
    if quality.against_unscaled == "better" and unscaled > 0:
        return f"These scales cut the KL by {percent(1 - kl / unscaled)} from scale 1.0. {evidence}"
    if quality.against_unscaled == "worse":
        loss = f"{figure(kl - unscaled)} ({interval((-ends[1], -ends[0]))})"
        return f"These scales do worse than scale 1.0. The loss is {loss}."
    return f"These scales gain nothing beyond the noise between rows. {evidence}"
