"""The trail that a verdict leaves: what it is about, its entry in kvcalib.json, and the card."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.record import identify, weights_fingerprint
from kvcalib.checkpoint.write import record_card
from kvcalib.engines.judgement import predict_all
from kvcalib.engines.launch import Launch
from kvcalib.report.card import card_section
from kvcalib.results import Result, Subject

_FIGURES = (
    "kl",
    "kl_decode",
    "kl_unscaled",
    "kl_weights",
    "max_kl",
    "passing_max_kl",
    "perplexity",
    "reference_perplexity",
    "distinct_tokens",
    "longest_position",
)


def subject_of(checkpoint: Checkpoint) -> Subject:
    """As a static check sees it. The measured check adds the text, the device and the dtype."""
    return Subject(
        **identify(checkpoint),
        weights_fingerprint=weights_fingerprint(checkpoint),
        context=checkpoint.decoder.context,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def write_card(result: Result, engines: Sequence[str], launch: Launch, how: str) -> None:
    """The commands are those for the output under another name, so that they hold no path."""
    assert result.output is not None
    nameless = replace(open_checkpoint(result.output), name="MODEL")
    predictions = predict_all(nameless, engines, launch).predictions.values()
    section = card_section(result, how, [prediction.serve_command for prediction in predictions])
    record_card(result.output, section)


def verdict_json(result: Result) -> Json:
    """The result without its messages and commands, which may hold paths."""
    whole = result.to_json()
    engines = {
        name: {key: engine[key] for key in ("version", "gpu", "backend", "observed")}
        | {"quality": engine["quality"] and {key: engine["quality"][key] for key in _FIGURES}}
        for name, engine in whole["engines"].items()
    }
    codes = dict.fromkeys((finding.code, finding.severity) for finding in result.findings)
    return {key: whole[key] for key in ("ok", "confirmed", "doubts", "subject")} | {
        "strict": result.strict,
        "allowed": list(result.allowed),
        "findings": [{"code": code, "severity": severity} for code, severity in codes],
        "engines": engines,
    }
