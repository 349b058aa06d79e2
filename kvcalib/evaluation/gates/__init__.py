"""Turn measurements into findings. docs/verify.md gives the measurements behind each limit.

Every test is written so that NaN fails it.
"""

from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.findings import Finding, passes
from kvcalib.prediction import Prediction
from kvcalib.results import Quality

from .fixes import Fixes
from .gain import judge_gain
from .kl import judge_kl
from .layers import judge_layers

_WEIGHTS_FIRST = "Fix the model first (nonsense-model): until then, this says little of the cache."


def judge_quality(
    quality: Quality, prediction: Prediction, checkpoint: Checkpoint
) -> list[Finding]:
    """The findings on one engine's cache."""
    fixes = Fixes(checkpoint, prediction, quality)
    in_layers = list(judge_layers(quality, prediction, fixes))
    findings = [*judge_kl(quality, fixes, layers_pass=passes(in_layers)), *in_layers]
    if quality.is_nonsense:
        findings = [replace(finding, fix=_WEIGHTS_FIRST) for finding in findings]
    elif prediction.kv_cache_dtype.is_calibrated:
        findings += judge_gain(quality, prediction, fixes, passed=passes(findings))
    return [replace(finding, engine=prediction.engine) for finding in findings]
