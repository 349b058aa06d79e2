"""What the scales are worth, against a cache that has none."""

from collections.abc import Iterator

from kvcalib.checkpoint.record import alignments
from kvcalib.findings import Code, Finding
from kvcalib.prediction import Prediction
from kvcalib.results import Quality
from kvcalib.scales import LayerScales

from .fixes import Fixes

# Scales are worse than 1.0 if they lose this many times as much: beyond the noise between rows, or
# by so much that no interval is needed.
_WORSE, _FAR_WORSE = 1.25, 2.0
_LEAST_LOSS = 1e-4


def judge_gain(
    quality: Quality, prediction: Prediction, fixes: Fixes, *, passed: bool
) -> Iterator[Finding]:
    if quality.unscaled_reference:
        yield _gain_of_edit(quality, prediction, fixes.no_edit)
        return
    unscaled = all(_is_unscaled(layer) for layer in prediction.layers)
    figures = f"the KL is {quality.kl:.3g} with these scales and {quality.kl_unscaled:.3g} at 1.0."
    if passed and (unscaled or not fixes.takes_scales):
        message = f"Scale 1.0 is safe for this model on this text, at a KL of {quality.kl:.3g}."
        yield Code.UNIT_SCALE_SAFE.finding(message)
    elif not fixes.takes_scales:
        message = f"Scale 1.0, which {prediction.engine} will use, is not safe for this model."
        yield Code.UNIT_SCALE_UNSAFE.finding(message, fixes.better_scales)
    elif _is_worse(quality):
        message = f"These scales do worse than none: {figures}"
        yield Code.WORSE_THAN_UNSCALED.finding(message, fixes.better_scales)
    elif passed and quality.against_unscaled == "better":
        yield Code.GAIN.finding(f"Calibration helps: {figures}")
    elif passed and quality.gain_interval:
        worse = quality.against_unscaled == "worse"
        verdict = "does a little better" if worse else "does as well, within the noise between rows"
        # What --align gained is in both figures.
        scale = "On these aligned weights, scale" if alignments(fixes.checkpoint) else "Scale"
        yield Code.NO_GAIN.finding(f"{scale} 1.0 {verdict}: {figures}")


def _gain_of_edit(quality: Quality, prediction: Prediction, fix: str) -> Finding:
    source = "with this cache" if prediction.kv_cache_dtype.scales_itself else "at scale 1.0"
    figures = (
        f"the KL is {quality.kl:.3g}, of which the edit alone costs {quality.kl_weights:.2g}. "
        f"The source {source} has {quality.kl_unscaled:.3g}."
    )
    if quality.against_unscaled == "better":
        return Code.GAIN.finding(f"The edit helps: {figures}")
    if quality.against_unscaled == "worse" or quality.kl > _FAR_WORSE * quality.kl_unscaled:
        return Code.WORSE_THAN_UNSCALED.finding(f"The edit does harm: {figures}", fix)
    return Code.NO_GAIN.finding(f"The edit gains nothing beyond the noise: {figures}", fix)


def _is_unscaled(scales: LayerScales) -> bool:
    return {*scales.q_scale, *scales.k_scale, *scales.v_scale} == {1.0}


def _is_worse(quality: Quality) -> bool:
    """In terms of the cache's own cost: under --reference, the weights' is in both KLs."""
    loss = quality.kl - quality.kl_unscaled
    at_one = (quality.kl if quality.kl_cache is None else quality.kl_cache) - loss
    factor = _WORSE if quality.against_unscaled == "worse" else _FAR_WORSE
    return loss > _LEAST_LOSS and at_one + loss > factor * at_one
