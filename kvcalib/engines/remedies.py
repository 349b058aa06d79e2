"""Fit each remedy to the launch: name its engines, and advise nothing that would not work."""

from collections.abc import Sequence
from dataclasses import replace

from kvcalib.checkpoint import edit
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats.rotations import cache_rotations
from kvcalib.errors import KvcalibError
from kvcalib.findings import (
    Action,
    Code,
    Finding,
    Remedy,
    action_of,
    kvcalib_command,
)

from .audit import has_whole_scales, intended_scales
from .judgement import Judgement
from .launch import Launch
from .layout import check_placeable

_CHECKED_LIVE = "The check of the server shows whether it answers as the model does."
_WITHOUT_LINE = (
    f"Run {kvcalib_command('verify', on='')} without --kv-cache-dtype or a launch line, and take "
    "the cache's flags from the command that it prints."
)
_OFF_THE_LINE = "First remove that setting from the launch line after `--`."


def with_working_fixes(
    judgement: Judgement, checkpoint: Checkpoint, engines: Sequence[str], launch: Launch
) -> tuple[Finding, ...]:
    findings, predictions = judgement.findings, judgement.predictions
    better: dict[Action, str] = {"check-live": _CHECKED_LIVE} if launch.checked_live else {}
    if launch.line:
        better["default-cache"] = _WITHOUT_LINE
    if codes := {f.code for f in findings if action_of(f.fix) in ("calibrate", "repair")}:
        # A model that merely lacks scales is the common case, and is spared the trial.
        better |= _rewrites(checkpoint, engines, launch.gpu, trial=codes != {Code.UNCALIBRATED})

    def spelled(fix: str, engine: str | None) -> str:
        if action_of(fix) == "roll-back" and (back := predictions[str(engine)].rollback_command):
            return f"For a 16-bit cache, serve with `{back}`."
        if isinstance(fix, Remedy) and fix.action in better:
            return " ".join(filter(None, [fix.before, better[fix.action], fix.after]))
        if launch.line and action_of(fix) in ("verify", "unskip"):
            return f"{fix} {_OFF_THE_LINE}"
        return str(fix)

    return tuple(replace(f, fix=spelled(f.fix, f.engine)) for f in findings)


def scales_from_elsewhere(checkpoint: Checkpoint, engines: Sequence[str]) -> str:
    """For weights that kvcalib cannot run. It ends with the one check that does not run them."""
    flags = _flags(engines)
    check = kvcalib_command("verify", *flags, "--run", on="OUT")
    if cache_rotations(checkpoint):
        return (
            "They rotate Q, K or V, so the original model's scales do not suit them. Quantise "
            f"again, have that tool calibrate an fp8 cache too, and check its output with {check}."
        )
    calibrate = kvcalib_command("calibrate", *flags, on="SOURCE -o SCALES")
    apply = kvcalib_command("apply", *flags, on="SCALES CHECKPOINT -o OUT")
    return (
        f"Calibrate the unquantised model with {calibrate}, move its scales with {apply}, and "
        f"let the engine measure them with {check}."
    )


def _names(engines: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(spec.lower().replace(" ", "") for spec in engines))


def _flags(engines: Sequence[str]) -> tuple[str, ...]:
    names = _names(engines)
    return () if names == ["vllm"] else tuple(f"--engine {name}" for name in names)


def _rewrites(
    checkpoint: Checkpoint, engines: Sequence[str], gpu: str, *, trial: bool
) -> dict[Action, str]:
    """What to say for the two that write scales. `trial` places made-up scales in memory."""
    names, flags = _names(engines), _flags(engines)
    if trial and (refusal := _refusal(checkpoint, names, False, gpu)):
        fix = f"New scales would not help this checkpoint as it is. {refusal.fix}"
        return {"calibrate": fix, "repair": fix}
    calibrate, repair = Remedy("calibrate", flags), Remedy("repair", flags)
    stored = (scale for scales in intended_scales(checkpoint).values() for scale in scales)
    per_head = any(len(scale.values) > 1 for scale in stored)
    if not has_whole_scales(checkpoint) or (
        per_head and _refusal(checkpoint, names, per_head, gpu)
    ):
        repair = calibrate
    return {"calibrate": str(calibrate), "repair": str(repair)}


def _refusal(
    checkpoint: Checkpoint, engines: Sequence[str], per_head: bool, gpu: str
) -> KvcalibError | None:
    try:
        check_placeable(edit.without_other_weights(checkpoint), engines, per_head, gpu)
    except KvcalibError as error:
        return error
    return None
