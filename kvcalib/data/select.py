"""Choose the rows for calibration, and others to check it on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import as_file, files
from typing import Literal

import numpy as np

from kvcalib.errors import DataError, OptionError
from kvcalib.options import DEFAULT_LENGTH, HELD_OUT_SAMPLES, DataOptions, Recipe

from .content import content_of
from .encode import Encoder
from .json_files import read_json_lines
from .rows import Row, Rows
from .sample import Drawn, draw
from .sources import public_name

Part = Literal["calibration", "heldout"]
_ORIGINS = {"calibration": "the built-in corpus", "heldout": "the built-in held-out text"}
# What two CPU cores get through in about five minutes, with a 135M model.
_CPU_TOKENS = {"calibration": 24_000, "heldout": 6_500}


def calibration_rows(
    encoder: Encoder, recipe: Recipe, on_gpu: bool, hold_out: bool
) -> tuple[Rows, Rows | None]:
    """Held-out rows are the user's that calibration leaves over, or else the built-in ones."""
    length, spare = _row_length(encoder, recipe.max_length), HELD_OUT_SAMPLES * hold_out
    if recipe.data:
        drawn, skipped = draw(recipe, spare)
        rows = replace(_encoded(encoder, drawn[: recipe.samples], length), skipped=skipped)
        rest = _unseen(encoder, drawn[recipe.samples :], length, rows)
    else:
        # A recorded run is repeated with its own rows, whatever this device would have taken.
        recorded = recipe.recorded and recipe.recorded.builtin_rows
        samples, in_full = recorded or recipe.samples, on_gpu or bool(recorded)
        rows, rest = _builtin_rows(encoder, "calibration", samples, length, in_full), None
    if hold_out and rest is None:
        rest = _builtin_rows(encoder, "heldout", spare, length, on_gpu)
    return rows, rest


def verification_rows(encoder: Encoder, recipe: DataOptions, on_gpu: bool) -> Rows:
    length = _row_length(encoder, recipe.max_length)
    if recipe.data:
        drawn, skipped = draw(recipe, from_end=True)
        return replace(_encoded(encoder, drawn, length), skipped=skipped)
    rows = _builtin_rows(encoder, "heldout", recipe.samples, length, on_gpu)
    if length > max(rows.longest, DEFAULT_LENGTH):
        raise DataError(
            f"The built-in held-out text has {rows.longest:,} tokens, too few for --max-length "
            f"{length:,}; repeating it would hide what fp8 costs.",
            "Give a text of that length with --data.",
        )
    return rows


def _row_length(encoder: Encoder, max_length: int | None) -> int:
    context = encoder.checkpoint.decoder.context
    if max_length and context and max_length > context:
        raise OptionError(
            f"--max-length {max_length:,} is beyond the model's context of {context:,} tokens.",
            "Lower it, or leave it out.",
        )
    return max_length or min(DEFAULT_LENGTH, context or DEFAULT_LENGTH)


def _encoded(encoder: Encoder, drawn: list[Drawn], length: int) -> Rows:
    shares = Counter(row.source for row in drawn)
    names = (
        public_name(source) + (f" ({count:,})" if len(shares) > 1 else "")
        for source, count in shares.items()
    )
    return _cut(
        (encoder.encode_start(row.content, length) for row in drawn), length, ", ".join(names)
    )


def _unseen(encoder: Encoder, drawn: list[Drawn], length: int, used: Rows) -> Rows | None:
    """Data sets repeat rows, and a copy of a calibration row is not held out."""
    seen = {row.tobytes() for row in used.rows}
    starts = (encoder.encode_start(row.content, length)[:length] for row in drawn)
    fresh = [row for row, ids in zip(drawn, starts, strict=True) if ids.tobytes() not in seen]
    return _encoded(encoder, fresh, length) if fresh else None


def _builtin_rows(encoder: Encoder, part: Part, samples: int, length: int, in_full: bool) -> Rows:
    """The corpus is stored so that any first few rows are varied.

    Beyond the default length, its documents are joined end to end. None is ever repeated, which
    would make the text easy and hide what fp8 costs.
    """
    with as_file(files("kvcalib.data.corpus") / f"{part}.jsonl") as path:
        contents = [content_of(record, None) for record in read_json_lines(path)]
    rows = [encoder.encode(content, plain_chat=True) for content in contents if content]
    if length > DEFAULT_LENGTH:
        joined = np.concatenate(rows)
        rows = [joined[start : start + length] for start in range(0, len(joined), length)]
    if not in_full:
        before = np.cumsum([0] + [min(len(row), length) for row in rows])
        rows = rows[: int((before < _CPU_TOKENS[part]).sum())]
    return _cut(rows[:samples], length, _ORIGINS[part])


def _cut(rows: Iterable[Row], length: int, origin: str) -> Rows:
    kept = [(row[:length].copy(), len(row) > length) for row in rows]
    return Rows(tuple(row for row, _ in kept), origin, cut=sum(cut for _, cut in kept))
