"""Whether the text and the model can bear a verdict at all."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcalib.data.rows import Rows
from kvcalib.findings import Code, Finding
from kvcalib.results import Limits, Quality

if TYPE_CHECKING:
    from kvcalib.data.held_out import HeldOut


def judge_text(text: "HeldOut", max_length: int | None = None) -> Iterator[Finding]:
    """`max_length` is the length that the user asked to have tested."""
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
    if max_length and text.longest < max_length:
        message = f"The longest row has {text.longest:,} tokens, so {max_length:,} was not tested."
        yield Code.LENGTH_NOT_REACHED.finding(message, "Give longer rows with --data.")


def judge_content(rows: Rows) -> Iterator[Finding]:
    """What the rows hold and the model never saw."""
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
