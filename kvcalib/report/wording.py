"""Figures and verdicts in words, the same on the page and at the terminal."""

import math
from collections.abc import Sequence

from kvcalib.prediction import Prediction
from kvcalib.results import Quality, Result
from kvcalib.scales import KINDS

BASES = {"run": "checked against a run of the engine", "source": "from reading the engine"}


def printable(text: str) -> str:
    """A name in a checkpoint could hold control codes, or bytes that are not UTF-8."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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


def scope(result: Result) -> str:
    """What the verdict leaves out. Empty only if every engine's cache was measured."""
    if result.plan:
        return "dry run: nothing was measured, and no checkpoint was written"
    if not result.qualities:
        if result.server:
            return "static and server checks only: no fp8 cache was measured"
        return "static check only: nothing was measured"
    unmeasured = [name for name in result.engines if name not in result.qualities]
    return f"static check only for {', '.join(unmeasured)}" if unmeasured else ""


def launch_label(result: Result) -> str:
    if not result.ok:
        return "The launch that was judged"
    return "Once it is written, serve with" if result.plan else "Serve with"


def gain(quality: Quality, prediction: Prediction) -> str:
    """What the scales do to the KL, against the same checkpoint at scale 1.0."""
    kl, unscaled, ends = quality.kl, quality.kl_unscaled, quality.gain_interval
    if all(set(layer.of(kind)) == {1.0} for layer in prediction.layers for kind in KINDS):
        return "Every scale in use is 1.0, so there is no gain to measure."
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
