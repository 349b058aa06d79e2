"""What is known of an inexact edit when its source is not at hand.

That is a fit, or --align on quantised weights. Such a checkpoint, measured from itself, shows what
the cache costs, and not what the edit did. Only the record of a run that had the source can speak
for that.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import FITTED_CONTEXT
from kvcalib.checkpoint.record import (
    alignments,
    calibrated_cache,
    calibration_record,
    has_inexact_edit,
    vouched_verdict,
)
from kvcalib.engines.overrides import Overrides
from kvcalib.errors import CheckpointError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch
from kvcalib.findings import Code, Finding, kvcalib_command

from .kl import CACHE_KL_CODES

_MEASURE = f"Measure it from its source: {kvcalib_command('verify', '--reference SOURCE')}."
# These doubts weaken a proof's figures. Those about an engine are raised anew for each launch.
_WEAK_EVIDENCE = (
    *(Code.LENGTH_UNTESTED, Code.DTYPE_UNTESTED, Code.TOO_LITTLE_TEXT),
    *(Code.CALIBRATION_ROWS, Code.NONSENSE_MODEL),
)


@dataclass(frozen=True)
class _Proof:
    """A recorded run from the source to this very checkpoint, with `cache`.

    `needed` is the limit that its worst part meets, and `edit` the edit's own share of its `kl`.
    """

    cache: CacheDtype
    kl: float
    needed: float
    edit: float
    findings: list[object]

    def had(self, code: Code, severity: str) -> bool:
        return {"code": code, "severity": severity} in self.findings


def judge_fit(given: CheckInput, launch: CheckedLaunch) -> Iterator[Finding]:
    checkpoint, reference = given.checkpoint, given.reference
    if not _is_inexact(checkpoint):
        return
    fitted, served = _fitted_context(checkpoint), launch.served_length or given.served_length
    # The static check holds a launch to the config's figure.
    is_unknown_to_config = fitted != checkpoint.decoder.fitted_context
    if fitted and is_unknown_to_config and not (served and served <= fitted):
        yield Code.BEYOND_FITTED_CONTEXT.finding(
            f"The record says that Q and K were fitted for {fitted:,} tokens, and config.json does "
            "not. This launch allows more, and the edit does harm beyond them.",
            f"Set {FITTED_CONTEXT} to {fitted} in config.json again.",
        )
    if launch.quality and reference and not _is_inexact(reference):
        return  # measured from its source
    if not Overrides(checkpoint, launch.engine, launch.launch).keeps_model:
        message = "Q and K were edited for the model in config.json, and this launch changes that."
        yield Code.FIT_UNPROVEN.finding(message, _MEASURE)
    elif proof := _proof(checkpoint):
        yield from _judge_proof(given, launch, proof)
    else:
        message = "Q and K were edited, and nothing here shows what that costs this checkpoint."
        yield Code.FIT_UNPROVEN.finding(message, _MEASURE)


def _judge_proof(given: CheckInput, launch: CheckedLaunch, proof: _Proof) -> Iterator[Finding]:
    measured = f"Q and K were edited. From their source, calibrate measured a KL of {proof.kl:.3g}"
    measured += f" with {proof.cache.short_name}, {proof.edit:.3g} of it from the edit."
    findings = list(_judge_cost(launch, proof, given.options.max_kl, measured))
    if "config_fingerprint" not in (calibration_record(given.checkpoint) or {}):
        message = f"{measured} The record does not say with which RoPE settings."
        findings.append(Code.FIT_UNPROVEN.finding(message, _MEASURE))
    # Under its own code, so that the `--allow` which passed the proof passes this check too.
    message = "Q and K were edited, and the recorded proof of that edit had this doubt."
    doubts = (code for code in _WEAK_EVIDENCE if proof.had(code, "doubt"))
    findings += [code.finding(message, _MEASURE, severity="doubt") for code in doubts]
    yield from findings or [Code.FIT_PROVEN.finding(measured)]


def _judge_cost(
    launch: CheckedLaunch, proof: _Proof, limit: float, measured: str
) -> Iterator[Finding]:
    """The edit's KL and a cache's add up. The recorded loss speaks for its own cache alone."""
    cache, figures = launch.prediction.kv_cache_dtype, launch.figures
    is_proofs_cache = cache is proof.cache and not launch.prediction.skip_layers
    own = max(figures.kl, figures.kl_decode) if figures else 0.0
    if proof.needed > limit and (is_proofs_cache or proof.had(Code.HIGH_WEIGHTS_KL, "error")):
        message = f"{measured} Its worst part needs a limit of {proof.needed:g}."
        yield Code.FIT_UNPROVEN.finding(message, _MEASURE, severity="error")
    elif own <= limit < own + proof.edit:  # a cache that fails by itself has its own finding
        total = f"With this cache's {own:.3g}, that" if figures else "That"
        message = f"{measured} {total} is above the limit of {limit:g}."
        yield Code.FIT_UNPROVEN.finding(message, _MEASURE, severity="error")
    elif figures and own <= limit and not is_proofs_cache:
        # The record has no figure for the edit's worst part: take its share to be the same there.
        worst = (figures.passing_max_kl or own) + proof.needed * proof.edit / proof.kl
        # Two errors that point the same way add as their square roots do.
        if max(worst, (own**0.5 + proof.edit**0.5) ** 2) > limit:
            message = f"{measured} Together with this cache, the KL may be above the limit."
            yield Code.FIT_UNPROVEN.finding(message, _MEASURE)


def _is_inexact(checkpoint: Checkpoint) -> bool:
    return bool(_fitted_context(checkpoint)) or has_inexact_edit(checkpoint)


def _fitted_context(checkpoint: Checkpoint) -> int | None:
    """The shortest that the config or the record gives."""
    contexts = [checkpoint.decoder.fitted_context]
    with suppress(CheckpointError):
        contexts += [edit.get("context") for edit in alignments(checkpoint)]
    return min((tokens for tokens in contexts if type(tokens) is int and tokens > 0), default=None)


def _proof(checkpoint: Checkpoint) -> _Proof | None:
    match vouched_verdict(checkpoint):
        case {"subject": {"reference": str()}, "findings": list(found), "engines": dict(engines)}:
            first = next(iter(engines.values()), None)
        case _:
            return None
    match first:
        case {
            "quality": {
                "kl": float(kl),
                "kl_weights": float(weights),
                "passing_max_kl": float(needed),
                "max_kl": float(limit),
            } as figures
        } if kl > 0:
            floor = figures.get("kl_floor")  # which every cache's own KL has in it already
            edit = max(weights - floor, 0.0) if isinstance(floor, float) else weights
            proof = _Proof(calibrated_cache(checkpoint), kl, needed, edit, found)
            failed = any(proof.had(c, "error") for c in (*CACHE_KL_CODES, Code.HIGH_WEIGHTS_KL))
            return proof if failed else replace(proof, needed=min(needed, limit))
    return None
