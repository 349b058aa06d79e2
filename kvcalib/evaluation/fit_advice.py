"""Whether `--fit` is worth running after a check has failed, from a short trial of it."""

from collections.abc import Iterator, Sequence

from kvcalib.cache_format import TARGET_CACHES
from kvcalib.checkpoint.edit import without_other_weights
from kvcalib.engines.launch import OVERRIDE_FLAGS
from kvcalib.engines.layout import check_placeable
from kvcalib.engines.length import longest_context
from kvcalib.engines.lora import rules_out_edits
from kvcalib.errors import KvcalibError
from kvcalib.findings import Code, Finding, spans
from kvcalib.prediction import Prediction

from .gates.fixes import calibrate_command
from .gates.kl import CACHE_KL_CODES
from .inputs import CheckInput
from .launches import CheckedLaunch

# Any other error has a remedy of its own, and would spoil the estimate.
_FROM_ROUNDING = {
    *CACHE_KL_CODES,
    *(Code.HUGE_SCORES, Code.UNIT_SCALE_UNSAFE, Code.ENGINE_KL, Code.TASK_DROP),
}
_LEAST_GAIN = 0.2  # of the KL


def advise_fit(given: CheckInput, launches: Sequence[CheckedLaunch]) -> Iterator[Finding]:
    """For the launch with the least KL, of those that fail for nothing but their rounding."""
    failing = [(each, each.quality) for each in launches if each.quality and _may_gain(each)]
    if not failing:
        return
    from kvcalib.calibration.edits.write import why_not_editable  # both import torch

    from .simulator.fit_trial import try_fit

    checkpoint, (launch, quality) = given.checkpoint, min(failing, key=lambda pair: pair[1].kl)
    if why_not_editable(checkpoint) or rules_out_edits(launch.prediction.command):
        return
    prediction = launch.to_simulate
    assert prediction
    cache = prediction.kv_cache_dtype
    context = int(min(given.served_length or given.tested_length, longest_context(checkpoint)))
    try:
        _check_writable(given, prediction)
        trial = try_fit(given, prediction, context)
    except KvcalibError:  # the fit would be refused too, and the verdict stands without advice
        return
    if not trial.layers:  # they all share their caches
        return
    # No edit removes the weights' loss, or 16 bits' own noise.
    kept = min(max(quality.kl_weights or 0.0, quality.kl_floor), quality.kl)
    kl = kept + (quality.kl - kept) * trial.error_left
    message = (
        f"From a short trial on layers {spans(trial.layers)}, --fit would take the KL with "
        f"{cache.short_name} from {quality.kl:.3g} to about {kl:.2g}"
    )
    if not kl <= (1 - _LEAST_GAIN) * quality.kl:
        yield Code.FIT_ESTIMATE.finding(f"{message}, which is not worth it.", engine=launch.engine)
        return
    worst = (quality.passing_max_kl or quality.kl) * kl / quality.kl
    outlook = "within" if worst <= quality.max_kl else "still above"
    message += f", and its worst part to about {worst:.2g}: {outlook} the limit."
    served = [] if context == checkpoint.decoder.context else [f"--context {context}"]
    fix = f"Run {calibrate_command(prediction, '--fit', *served)}."
    if checkpoint.saved:  # a fit holds only for the config that it was made with
        fix = f"Move the line's {OVERRIDE_FLAGS[launch.engine]} into config.json first. {fix}"
    yield Code.FIT_ESTIMATE.finding(message, fix, launch.engine)


def _may_gain(launch: CheckedLaunch) -> bool:
    prediction, errors = launch.prediction, {finding.code for finding in launch.errors}
    is_target = prediction.kv_cache_dtype in TARGET_CACHES.values()
    if not is_target or launch.is_baseline or prediction.skip_layers or not launch.quality:
        return False
    is_sound = not launch.quality.is_nonsense and launch.quality.kl < float("inf")
    return is_sound and bool(errors & CACHE_KL_CODES) and errors <= _FROM_ROUNDING


def _check_writable(given: CheckInput, prediction: Prediction) -> None:
    """As `calibrate` does. It writes an edit even for weights that take no scales."""
    checkpoint, name = without_other_weights(given.checkpoint), prediction.kv_cache_dtype.short_name
    check_placeable(checkpoint, [prediction.engine], gpu=given.launch.gpu, cache=name, edited=True)
