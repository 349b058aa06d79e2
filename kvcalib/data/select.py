"""Choose the rows for calibration, and others to check it on."""

import heapq
import random
from collections.abc import Iterator
from importlib.resources import as_file, files
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import DataError, OptionError
from ..recipe import Recipe
from .encode import Content, Encoder, content_of
from .records import read_records
from .rows import Row, Rows

DEFAULT_LENGTH = 2048
HELD_OUT_SAMPLES = 16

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
        rows, rest = _user_rows(encoder, recipe, length, spare)
    else:
        rows, rest = _builtin_rows(encoder, "calibration", recipe.samples, length, on_gpu), None
    if hold_out and rest is None:
        rest = _builtin_rows(encoder, "heldout", spare, length, on_gpu)
    return rows, rest


def verification_rows(encoder: Encoder, recipe: Recipe, on_gpu: bool) -> Rows:
    length = _row_length(encoder, recipe.max_length)
    if recipe.data:
        return _user_rows(encoder, recipe, length, 0)[0]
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


def _user_rows(
    encoder: Encoder, recipe: Recipe, length: int, spare: int
) -> tuple[Rows, Rows | None]:
    """A seeded sample of all the sources' rows, and up to `spare` others from the rest."""
    sources, samples, skipped = recipe.data, recipe.samples, 0

    def contents() -> Iterator[Content]:
        nonlocal skipped
        for source in sources:
            used = 0
            for record in read_records(source):
                if content := content_of(record, recipe.text_column):
                    used += 1
                    yield content
                else:
                    skipped += 1
            if not used:
                raise DataError(f"{source} is empty, or has only blank rows.", "Give it some text.")

    draw = random.Random(recipe.seed).random
    chosen = heapq.nsmallest(samples + spare, contents(), key=lambda _: draw())
    rows = [encoder.encode(content) for content in chosen]
    origin = ", ".join(Path(source).name for source in sources)
    rest = _cut(rows[samples:], length, origin) if rows[samples:] else None
    return _cut(rows[:samples], length, origin, skipped), rest


def _builtin_rows(encoder: Encoder, part: Part, samples: int, length: int, on_gpu: bool) -> Rows:
    """The corpus is stored so that any first few rows are varied.

    Beyond the default length, its documents are joined end to end. None is ever repeated, which
    would make the text easy and hide what fp8 costs.
    """
    with as_file(files("kvcalib.data.corpus") / f"{part}.jsonl") as path:
        contents = [content_of(record, None) for record in read_records(path)]
    rows = [encoder.encode(content, plain_chat=True) for content in contents if content]
    if length > DEFAULT_LENGTH:
        joined = np.concatenate(rows)
        rows = [joined[start : start + length] for start in range(0, len(joined), length)]
    if not on_gpu:
        before = np.cumsum([0] + [min(len(row), length) for row in rows])
        rows = rows[: int((before < _CPU_TOKENS[part]).sum())]
    return _cut(rows[:samples], length, _ORIGINS[part])


def _cut(rows: list[Row], length: int, origin: str, skipped: int = 0) -> Rows:
    cut = sum(len(row) > length for row in rows)
    return Rows(tuple(row[:length] for row in rows), origin, skipped, cut)
