"""Advise `calibrate` or `apply` only where it would work, and spell it for the chosen engines."""

from collections.abc import Sequence
from dataclasses import replace

from kvcalib.checkpoint import edit
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import KvcalibError
from kvcalib.findings import Code, Finding

from .audit import has_whole_scales, intended_scales
from .fixes import CHECK_LIVE, DEFAULT_CACHE, RECALIBRATE, REPAIR
from .judgement import parse_engines
from .launch import Launch
from .layout import check_placeable

_CHECKED_LIVE = "The check of the server shows whether it answers as the model does."
_WITHOUT_LINE = (
    "Run `kvcalib verify` without --kv-cache-dtype or a launch line, and take the cache's flags "
    "from the command that it prints."
)
_LAUNCH_FLAGS = ("--tp", "--backend", "--skip-layer")


def with_working_fixes(
    findings: Sequence[Finding], checkpoint: Checkpoint, engines: Sequence[str], launch: Launch
) -> tuple[Finding, ...]:
    better = {CHECK_LIVE: _CHECKED_LIVE} if launch.checked_live else {}
    if launch.line:
        better[DEFAULT_CACHE] = _WITHOUT_LINE
    codes = {f.code for f in findings if RECALIBRATE in f.fix or REPAIR in f.fix}
    if codes:
        # A model that merely lacks scales is the common case, and is spared the trial.
        better |= _rewrites(checkpoint, engines, launch.gpu, trial=codes != {Code.UNCALIBRATED})

    def improved(fix: str) -> str:
        if launch.line and any(flag in fix for flag in _LAUNCH_FLAGS):
            fix += " First remove that setting from the launch line after `--`."
        usual = next((usual for usual in better if usual in fix), None)
        return fix.replace(usual, better[usual]) if usual else fix

    return tuple(replace(finding, fix=improved(finding.fix)) for finding in findings)


def _rewrites(
    checkpoint: Checkpoint, engines: Sequence[str], gpu: str, *, trial: bool
) -> dict[str, str]:
    """What to say in place of RECALIBRATE and REPAIR. `trial` places made-up scales in memory."""
    names = [f"{e.name}=={v}" if v else e.name for e, v in parse_engines(engines)]
    flags = "" if names == ["vllm"] else "".join(f" --engine {name}" for name in names)
    if trial and (refusal := _refusal(checkpoint, names, False, gpu)):
        fix = f"New scales would not help this checkpoint as it is. {refusal.fix}"
        return {RECALIBRATE: fix, REPAIR: fix}
    calibrate, repair = (fix.replace("OUT`", f"OUT{flags}`") for fix in (RECALIBRATE, REPAIR))
    stored = (scale for scales in intended_scales(checkpoint).values() for scale in scales)
    per_head = any(len(scale.values) > 1 for scale in stored)
    if not has_whole_scales(checkpoint) or (
        per_head and _refusal(checkpoint, names, per_head, gpu)
    ):
        repair = calibrate
    return {RECALIBRATE: calibrate, REPAIR: repair}


def _refusal(
    checkpoint: Checkpoint, engines: Sequence[str], per_head: bool, gpu: str
) -> KvcalibError | None:
    try:
        check_placeable(edit.without_other_weights(checkpoint), engines, per_head, gpu)
    except KvcalibError as error:
        return error
    return None
