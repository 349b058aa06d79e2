"""Choose the rows to measure on: none twice, and none that the scales were calibrated on."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from kvcalib.checkpoint.contents import Json
from kvcalib.checkpoint.record import calibration_record
from kvcalib.errors import DataError
from kvcalib.options import DEFAULT_LENGTH, HELD_OUT_SAMPLES, DataOptions, Recipe
from kvcalib.results import Limits

from . import builtin, recall
from .encode import Encoder
from .novelty import distinct_tokens, row_hash, tokens_in_context, without_repeats
from .positions import Packed, joined, packed, to_the_end
from .rows import Row, Rows
from .sample import Drawn, draw
from .select import cut, encoded
from .sources import public_name

_SPARE_A_SAMPLE = 3  # rows drawn besides, to stand in for repeated ones
_SHORT_ROW = 64  # tokens, to guess how many rows a long one takes
_RECALL_TOKENS = {True: 32_768, False: 8192}  # at least, with a GPU and without
_MOST_TOP_UPS = 256

Span = tuple[int, int, str]  # a start, an end and a kind of text


@dataclass(frozen=True)
class HeldOut(Rows):
    """`spans` give each row's kinds of text: its --data sources, or parts of the built-in text.

    `recognised` rows were found to be calibration rows, and were passed over. If there were no
    others, they are all that is here, and `calibrated_on` is true.
    """

    spans: tuple[tuple[Span, ...], ...] = ()
    recognised: int = 0
    calibrated_on: bool = False

    @cached_property
    def distinct_tokens(self) -> int:
        return 0 if self.calibrated_on else distinct_tokens(self.rows)


@dataclass(frozen=True)
class _Used:
    """The hashes of calibration rows, none of which had more than `length` tokens."""

    hashes: Collection[str] = ()
    length: int = 0


def rows_to_draw(samples: int, reach: int) -> int:
    """So many of the user's rows give `samples` that are new, and fill one of `reach` tokens."""
    return (1 + _SPARE_A_SAMPLE) * samples + reach // _SHORT_ROW


def rows_to_prove_on(
    encoder: Encoder, recipe: Recipe, used: Rows, spare: Sequence[Drawn], on_gpu: bool, reach: int
) -> HeldOut:
    """For `calibrate`: the user's spare rows, topped up from the built-in text."""
    length = min(reach, recipe.max_length or DEFAULT_LENGTH)
    fresh = _Fresh(encoder, spare, _Used(set(used.hashes()), used.longest), length)
    own = _from_user(encoder, fresh, HELD_OUT_SAMPLES, reach, recipe.seed)
    if own and own.distinct_tokens >= Limits.distinct_tokens:
        return own
    if not encoder.has_tokenizer and not encoder.trust_remote_code:
        raise DataError(
            f"Too few rows are left for the check, and {encoder.checkpoint.name} has no tokenizer "
            "to read the built-in text with.",
            "Give more rows, lower --samples, or add --no-verify.",
        )
    # A long row of the user's may already hold the built-in text of this seed.
    text = _from_builtin(encoder, HELD_OUT_SAMPLES, on_gpu, reach, recipe.seed + bool(own))
    return _together(own, text) if own else text


def rows_to_verify_on(encoder: Encoder, options: DataOptions, on_gpu: bool, reach: int) -> HeldOut:
    """For `verify`. The longest row has `reach` tokens."""
    if not options.data:
        return _from_builtin(encoder, options.samples, on_gpu, reach, options.seed)
    length = min(reach, options.max_length or DEFAULT_LENGTH)
    used = _used_rows(encoder, options, calibration_record(encoder.checkpoint))
    spare = len(used.hashes) + rows_to_draw(options.samples, reach) - options.samples
    drawn, skipped = draw(options, spare, from_end=True)
    fresh, everything = (_Fresh(encoder, drawn, known, length) for known in (used, _Used()))
    new = _from_user(encoder, fresh, options.samples, reach, options.seed)
    rows = new or _from_user(encoder, everything, options.samples, reach, options.seed)
    assert rows
    return replace(rows, skipped=skipped, recognised=fresh.recognised, calibrated_on=not new)


def reaching(text: HeldOut, context: int) -> HeldOut:
    """With the rows again, joined into long ones that jump ahead to the end of the context."""
    far = joined(without_repeats(text.rows), context) if text.longest < context else []
    return replace(
        text,
        rows=(*text.rows, *far),
        spans=(*text.spans, *(((0, len(row), "joined rows"),) for row in far)),
        positions=(*text.places, *(to_the_end(len(row), context) for row in far)),
    )


@dataclass
class _Fresh:
    """Drawn rows whose first `length` tokens are new. It counts the calibration rows on the way."""

    encoder: Encoder
    drawn: Iterable[Drawn]
    used: _Used
    length: int
    recognised: int = 0

    def __iter__(self) -> Iterator[Drawn]:
        seen = set()
        for row in self.drawn:
            ids = self.encoder.encode_start(row.content, max(self.length, self.used.length))
            if row_hash(ids[: self.used.length]) in self.used.hashes:
                self.recognised += 1
            elif (key := row_hash(ids[: self.length])) not in seen:
                seen.add(key)
                yield row


def _used_rows(encoder: Encoder, options: DataOptions, calibration: Json | None) -> _Used:
    """A record has only digests of whole sets of rows. Its draw, made again, may give one."""
    match calibration:
        case {"tokens": {"row_hashes": list(hashes), "longest_row": int(length)}}:  # release 0.1.0
            return _Used(set(map(str, hashes)), length)
        case {
            "tokens": {"longest_row": int(length)} as tokens,
            "recipe": {"seed": int(seed), "samples": int(samples), "data": [_, *others]},
        } if samples > 0:
            again = options.model_copy(update={"seed": seed, "samples": samples})
        case _:
            return _Used()

    def matching(drawn: Sequence[Drawn], digest: object) -> list[str]:
        match digest:
            case {"rows": int(count), "sha256": sha256}:
                starts = (encoder.encode_start(row.content, length) for row in drawn[:count])
                rows = cut(starts, length, "")
                return rows.hashes() if sha256 in (rows.sha256(), rows.unordered_sha256()) else []
        return []

    if len(options.data) == 1 + len(others) and (whole := matching(draw(again)[0], tokens)):
        return _Used(set(whole), length)
    # Each source was shuffled by its place in the list, and the sources then took turns.
    digests = tokens.get("sources", [tokens])
    found: set[str] = set()
    for place, digest in enumerate(digests if isinstance(digests, list) else []):
        for source in options.data if digest else ():
            alone = again.model_copy(update={"data": (source,) * (place + 1)})
            found.update(matching(draw(alone, samples * place)[0][place :: place + 1], digest))
    return _Used(found, length)


def _from_user(
    encoder: Encoder, fresh: _Fresh, samples: int, reach: int, seed: int
) -> HeldOut | None:
    """The longest row goes on to `reach` tokens: with further rows, and then with built-in text."""
    remaining = iter(fresh)
    if not (drawn := list(islice(remaining, samples))):
        return None
    short = encoded(encoder, drawn, fresh.length)
    rows = [_whole(public_name(d.source), ids) for d, ids in zip(drawn, short.rows, strict=True)]
    longest = max(range(len(rows)), key=lambda number: len(rows[number].ids))

    def texts() -> Iterator[tuple[str, Row]]:
        for row in chain([drawn[longest]], remaining):
            yield public_name(row.source), encoder.encode_start(row.content, reach)
        if encoder.has_tokenizer:
            more = recall.compose(encoder, reach, seed)
            yield from ((kind, more.ids[start:end]) for start, end, kind in more.spans)

    rows[longest] = next(packed(texts(), reach))
    with_builtin = any(kind in recall.KINDS for _, _, kind in rows[longest].spans)
    origin = f"{short.origin} and {builtin.ORIGINS['heldout']}" if with_builtin else short.origin
    return replace(HeldOut(**vars(short)), origin=origin, **_fields(rows))


def _from_builtin(encoder: Encoder, samples: int, on_gpu: bool, reach: int, seed: int) -> HeldOut:
    """Rows of `reach` tokens that test recall, and short documents of many kinds."""
    length = min(reach, DEFAULT_LENGTH)
    count = min(-(-_RECALL_TOKENS[on_gpu] // reach), max(samples // 4, 1))
    documents = builtin.documents(encoder, "heldout", length, on_gpu)[: samples - count]
    rows = [_whole(document.kind, document.ids[:length]) for document in documents]
    more = (recall.compose(encoder, reach, seed + number) for number in range(_MOST_TOP_UPS))
    rows += islice(more, count)
    if samples >= HELD_OUT_SAMPLES:  # a short context takes more rows to give enough text
        seen = set().union(*(tokens_in_context(row.ids) for row in rows))
        while len(seen) < Limits.distinct_tokens and (row := next(more, None)):
            rows.append(row)
            seen |= tokens_in_context(row.ids)
    return HeldOut(origin=builtin.ORIGINS["heldout"], **_fields(rows))


def _whole(kind: str, ids: Row) -> Packed:
    return Packed(ids, ((0, len(ids), kind),))


def _fields(rows: Sequence[Packed]) -> dict[str, Any]:
    return {"rows": tuple(row.ids for row in rows), "spans": tuple(row.spans for row in rows)}


def _together(first: HeldOut, second: HeldOut) -> HeldOut:
    origins = dict.fromkeys([*first.origin.split(" and "), second.origin])
    rows, spans = first.rows + second.rows, first.spans + second.spans
    return replace(first, rows=rows, spans=spans, origin=" and ".join(origins))
