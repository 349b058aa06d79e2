"""Turn measurements into findings. docs/verify.md explains each limit.

Every test is written so that NaN fails it.
"""

from collections.abc import Iterator
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import judge_record
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch
from kvcalib.findings import OBSERVE, Code, Finding, passes
from kvcalib.prediction import Prediction
from kvcalib.results import Quality

from .evidence import judge_content, judge_dtype, judge_length, judge_model, judge_text
from .fit import judge_fit
from .fixes import Fixes
from .gain import judge_gain
from .kl import judge_kl, judge_observation
from .layers import judge_layers
from .tasks import judge_tasks

_WEIGHTS_FIRST = "Fix the model first (nonsense-model): until then, this says little of the cache."


def judge(given: CheckInput, launch: CheckedLaunch) -> CheckedLaunch:
    """With the findings on its figures, and without the static ones that those have answered."""
    findings = []
    for finding in launch.findings:
        if finding.code == Code.SCALES_RULED_OUT and launch.figures:  # 1.0 was measured instead
            findings.append(replace(finding, severity="warning"))
        elif not (finding.code == Code.CACHE_UNQUANTISED and launch.is_baseline):
            findings.append(finding)
    return replace(launch, findings=(*findings, *_findings(given, launch)))


def _findings(given: CheckInput, launch: CheckedLaunch) -> Iterator[Finding]:
    options, quality = given.options, launch.quality
    yield from judge_record(given.checkpoint)
    if launch.figures or launch.server:
        yield from judge_text(given.text)
        yield from judge_length(given, launch)
        yield from judge_content(given.text)
    if quality and (simulated := launch.to_simulate):
        yield from judge_model(quality)
        yield from [] if launch.observation else judge_dtype(given, simulated)
        yield from judge_quality(quality, simulated, given.checkpoint)
    elif launch.observation and launch.to_simulate and not given.simulates:
        message = "kvcalib's own torch has no GPU, so no layer was measured."
        yield Code.NOT_MEASURED.finding(message, "Give `--device cpu` to wait.")
    elif not (options.static or launch.to_simulate or launch.observation or launch.server):
        message = "Nothing was measured: this launch gives no working cache that kvcalib rounds to."
        if launch.errors:
            yield Code.NOT_MEASURED.finding(message, engine=launch.engine)
        else:
            yield Code.NOT_MEASURED.finding(message, OBSERVE, launch.engine, severity="doubt")
    if launch.observation:
        yield from judge_observation(launch.engine, launch.observation, quality)
    yield from judge_fit(given, launch)
    yield from judge_tasks(options.task, launch.tasks or ())


def judge_quality(
    quality: Quality, prediction: Prediction, checkpoint: Checkpoint
) -> list[Finding]:
    """The findings on one engine's cache."""
    fixes = Fixes(checkpoint, prediction, quality)
    in_layers = list(judge_layers(quality, prediction, fixes))
    findings = [*judge_kl(quality, fixes, layers_pass=passes(in_layers)), *in_layers]
    if quality.is_nonsense:
        findings = [replace(finding, fix=_WEIGHTS_FIRST) for finding in findings]
    elif prediction.kv_cache_dtype.is_calibrated or quality.unscaled_reference:
        findings += judge_gain(quality, prediction, fixes, passed=passes(findings))
    return [replace(finding, engine=prediction.engine) for finding in findings]
