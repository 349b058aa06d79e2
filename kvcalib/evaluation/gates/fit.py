"""What is known of a fit when its source is not at hand.

A fitted checkpoint that is measured from itself shows what the cache costs, and not what the edit
did. Only the record of a run that had the source can speak for that.
"""

from collections.abc import Iterator

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import vouched_verdict
from kvcalib.findings import Code, Finding, kvcalib_command

_MEASURE = f"Measure it from its source: {kvcalib_command('verify', '--reference SOURCE')}."


def judge_fit(checkpoint: Checkpoint, max_kl: float) -> Iterator[Finding]:
    if not checkpoint.decoder.fitted_context:
        return
    match _proof(checkpoint):
        case {"kl": float(kl), "passing_max_kl": float(needed), "max_kl": float(limit)}, ok, sure:
            measured = (
                f"Q and K were fitted. From their source, calibrate measured a KL of {kl:.3g}"
            )
            if needed > max_kl and not (ok and limit <= max_kl):
                message = f"{measured}, which in its worst part needs a limit of {needed:g}."
                yield Code.FIT_UNPROVEN.finding(message, _MEASURE, severity="error")
            elif sure:
                yield Code.FIT_PROVEN.finding(f"{measured}.")
            else:
                yield Code.FIT_UNPROVEN.finding(f"{measured}, but unconfirmed.", _MEASURE)
        case _:
            message = "Q and K were fitted, and nothing here shows what that costs these weights."
            yield Code.FIT_UNPROVEN.finding(message, _MEASURE)


def _proof(checkpoint: Checkpoint) -> tuple[object, bool, bool] | None:
    """Of a run from the source to this very checkpoint: its figures, `ok` and `confirmed`."""
    match vouched_verdict(checkpoint):
        case {
            "ok": bool(ok),
            "confirmed": bool(confirmed),
            "subject": {"reference": str()},
            "engines": dict(engines),
        }:
            first = next(iter(engines.values()), None)
            return first.get("quality") if isinstance(first, dict) else None, ok, confirmed
    return None
