"""Whether the text and the model can bear a verdict at all."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcalib.engines.launch import LENGTH_FLAGS
from kvcalib.engines.length import longest_context
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch
from kvcalib.findings import Code, Finding, kvcalib_command
from kvcalib.prediction import Prediction
from kvcalib.results import Limits, Quality

if TYPE_CHECKING:
    from kvcalib.data.held_out import HeldOut
    from kvcalib.data.rows import Rows


def judge_text(text: "HeldOut") -> Iterator[Finding]:
    if text.calibrated_on:
        message = "Every row is one that the scales were calibrated on, so none is held out."
        yield Code.CALIBRATION_ROWS.finding(message, "Give other rows, or leave out `--data`.")
    elif text.recognised:
        message = f"Rows that the scales were calibrated on were left out: {text.recognised:,}."
        yield Code.CALIBRATION_ROWS.finding(message, severity="info")
    if not text.calibrated_on and text.distinct_tokens < Limits.distinct_tokens:
        message = (
            f"The text has {text.distinct_tokens:,} distinct tokens. A verdict needs "
            f"{Limits.distinct_tokens:,}."
        )
        fix = "Give more text, or leave out `--data`, `--samples` and `--max-length`."
        yield Code.TOO_LITTLE_TEXT.finding(message, fix)


def judge_length(given: CheckInput, launch: CheckedLaunch) -> Iterator[Finding]:
    """An engine answers with one more token than the longest row that it takes."""
    tested, served = given.text.longest, launch.served_length or given.served_length
    if served and tested >= served - given.options.run:
        return
    allows = f"{served:,} tokens" if served else "a length that the config does not give"
    message = f"The launch allows {allows}, and only {tested:,} were tested."
    if given.options.server:
        fix = f"Start the server with a limit of {tested} tokens."
    elif given.launch.line:
        fix = f"Serve no more: put `{LENGTH_FLAGS[launch.engine]} {tested}` on the launch line."
    else:
        fix = f"To serve no more than was tested, add `--context {tested}`."
    if tested < given.tested_length:
        fix += " Without a tokenizer, kvcalib has no text of its own: give more rows with --data."
    elif served and served <= longest_context(given.checkpoint):
        fix += f" Or test it all, with {kvcalib_command('verify', '--max-length', served)}."
    yield Code.LENGTH_UNTESTED.finding(message, fix)


def judge_dtype(given: CheckInput, launch: Prediction) -> Iterator[Finding]:
    """float32 omits the rounding noise of 16 bits, and float16 can overflow."""
    if given.compute.name != (served := given.served_dtype(launch)):
        message = f"The model is served in {served}, and ran in {given.compute.name}."
        fix = f"Check it with {kvcalib_command('verify', '--dtype', served)}."
        yield Code.DTYPE_UNTESTED.finding(message, fix, launch.engine)


def judge_content(rows: "Rows") -> Iterator[Finding]:
    """What the rows hold and the model never saw."""
    if lines := rows.unreadable:
        message = f"Lines of --data that are not JSON objects were left out: {lines:,}."
        yield Code.CONTENT_LEFT_OUT.finding(message, "If they were rows, repair them.")
    for kind, count in sorted(rows.left_out.items()):
        message = f"In {count:,} of the rows, the model never saw this content: {kind}."
        fix = 'Give such rows as "text", rendered as they are served.'
        yield Code.CONTENT_LEFT_OUT.finding(message, fix)


def judge_model(quality: Quality) -> Iterator[Finding]:
    if not quality.is_nonsense:
        return
    message = (
        f"Even with a 16-bit cache, the perplexity is {quality.perplexity_16bit:,.0f}, above the "
        f"{quality.max_perplexity:,.0f} that any model of this text stays under."
    )
    reference, most = quality.reference_perplexity, quality.max_perplexity
    if reference is not None and reference <= most:
        message += f" The reference's is {reference:,.1f}: the weights are broken."
        yield Code.NONSENSE_MODEL.finding(message, "Export them again.", severity="error")
    else:
        fix = "Check the weights and the tokenizer, and that the text is of a kind that it knows."
        yield Code.NONSENSE_MODEL.finding(message, fix)
