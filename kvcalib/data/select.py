"""Choose the rows to calibrate on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kvcalib.errors import OptionError
from kvcalib.options import DEFAULT_LENGTH, Recipe

from . import builtin
from .encode import Encoder
from .rows import Row, Rows
from .sample import Drawn, draw
from .sources import public_name


def calibration_rows(
    encoder: Encoder, recipe: Recipe, on_gpu: bool, spare: int = 0
) -> tuple[Rows, list[Drawn]]:
    """Also up to `spare` more of the user's rows, which do not move the sample."""
    length = row_length(encoder, recipe.max_length)
    if recipe.data:
        drawn, skipped = draw(recipe, spare)
        rows = encoded(encoder, drawn[: recipe.samples], length)
        return replace(rows, skipped=skipped), drawn[recipe.samples :]
    # A recorded run is repeated with its own rows, whatever this device would have taken.
    recorded = recipe.recorded and recipe.recorded.builtin_rows
    documents = builtin.documents(encoder, "calibration", length, on_gpu or bool(recorded))
    chosen = (document.ids for document in documents[: recorded or recipe.samples])
    return cut(chosen, length, builtin.ORIGINS["calibration"]), []


def row_length(encoder: Encoder, max_length: int | None) -> int:
    context = encoder.checkpoint.decoder.context
    if max_length and context and max_length > context:
        raise OptionError(
            f"--max-length {max_length:,} is beyond the model's context of {context:,} tokens.",
            "Lower it, or leave it out.",
        )
    limits = (DEFAULT_LENGTH, context, encoder.checkpoint.decoder.fitted_context)
    return max_length or min(filter(None, limits))


def encoded(encoder: Encoder, drawn: Sequence[Drawn], length: int) -> Rows:
    shares = Counter(row.source for row in drawn)
    names = (
        public_name(source) + (f" ({count:,})" if len(shares) > 1 else "")
        for source, count in shares.items()
    )
    rows = cut((encoder.encode_start(r.content, length) for r in drawn), length, ", ".join(names))
    left_out = Counter(kind for row in drawn for kind in encoder.left_out(row.content))
    unreadable = sum({row.source: row.unreadable for row in drawn}.values())
    rows = replace(rows, unreadable=unreadable)
    return replace(rows, left_out=dict(left_out), sources=tuple(row.source for row in drawn))


def cut(rows: Iterable[Row], length: int, origin: str) -> Rows:
    kept = [(row[:length].copy(), len(row) > length) for row in rows]
    return Rows(tuple(row for row, _ in kept), origin, cut=sum(cut for _, cut in kept))
