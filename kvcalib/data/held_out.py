"""Choose the rows to measure on: none twice, and none that the scales were calibrated on."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from kvcalib.checkpoint.contents import Json
from kvcalib.errors import DataError
from kvcalib.options import DEFAULT_LENGTH, HELD_OUT_SAMPLES, DataOptions, Recipe
from kvcalib.results import Limits

from . import builtin
from .builtin import Document
from .encode import Encoder
from .novelty import distinct_tokens, row_hash, tokens_in_context, without_repeats
from .positions import joined, to_the_end
from .rows import Rows
from .sample import Drawn, draw
from .select import cut, encoded, row_length
from .sources import public_name

_SPARE_A_SAMPLE = 3  # rows drawn besides, to stand in for repeated ones
_MOST_PIECES = 256


@dataclass(frozen=True)
class HeldOut(Rows):
    """`kinds` has each row's kind of text: its --data source, or its part of the built-in text.

    `recognised` rows were found to be calibration rows, and were passed over. If there were no
    others, they are all that is here, and `calibrated_on` is true.
    """

    kinds: tuple[str, ...] = ()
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


def rows_to_prove_on(
    encoder: Encoder, recipe: Recipe, used: Rows, spare: Sequence[Drawn], on_gpu: bool
) -> HeldOut:
    """For `calibrate`: the user's spare rows, topped up from the built-in text."""
    length = row_length(encoder, recipe.max_length)
    fresh, _ = _fresh(encoder, spare, length, _Used(set(used.hashes()), length), HELD_OUT_SAMPLES)
    own = _from_user(encoder, fresh, length)
    if own.distinct_tokens >= Limits.distinct_tokens:
        return own
    documents = builtin.documents(encoder, "heldout", length, on_gpu)
    seen = set().union(*map(tokens_in_context, [*own.rows, *(d.ids[:length] for d in documents)]))
    # Short rows use only each document's start. What follows makes further rows.
    for piece in islice(_later_pieces(tuple(documents), length), _MOST_PIECES):
        if len(seen) >= Limits.distinct_tokens:
            break
        documents.append(piece)
        seen |= tokens_in_context(piece.ids)
    return _together(own, _from_builtin(documents, length))


def rows_to_verify_on(
    encoder: Encoder, options: DataOptions, on_gpu: bool, calibration: Json | None = None
) -> HeldOut:
    """For `verify`. `calibration` is the record of the run that measured the scales."""
    length = row_length(encoder, options.max_length)
    if not options.data:
        documents = builtin.documents(encoder, "heldout", length, on_gpu)
        return _long_enough(_from_builtin(documents[: options.samples], length), length)
    used = _used_rows(encoder, options, calibration)
    spare = len(used.hashes) + _SPARE_A_SAMPLE * options.samples
    drawn, skipped = draw(options, spare, from_end=True)
    fresh, recognised = _fresh(encoder, drawn, length, used, options.samples)
    chosen = fresh or _fresh(encoder, drawn, length, _Used(), options.samples)[0]
    rows = _from_user(encoder, chosen, length)
    return replace(rows, skipped=skipped, recognised=recognised, calibrated_on=not fresh)


def reaching(text: HeldOut, context: int) -> HeldOut:
    """With the rows again, joined into long ones that jump ahead to the end of the context."""
    far = joined(without_repeats(text.rows), context) if text.longest < context else []
    return replace(
        text,
        rows=(*text.rows, *far),
        kinds=(*text.kinds, *["joined rows"] * len(far)),
        positions=(*text.places, *(to_the_end(len(row), context) for row in far)),
    )


def _fresh(
    encoder: Encoder, drawn: Iterable[Drawn], length: int, used: _Used, count: int
) -> tuple[list[Drawn], int]:
    """The first `count` rows that are new, and the number of calibration rows met on the way."""
    fresh: dict[str, Drawn] = {}
    recognised = 0
    for row in drawn:
        ids = encoder.encode_start(row.content, max(length, used.length))
        if row_hash(ids[: used.length]) in used.hashes:
            recognised += 1
        else:
            fresh.setdefault(row_hash(ids[:length]), row)
        if len(fresh) == count:
            break
    return list(fresh.values()), recognised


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


def _from_user(encoder: Encoder, drawn: Sequence[Drawn], length: int) -> HeldOut:
    kinds = tuple(public_name(row.source) for row in drawn)
    return HeldOut(**vars(encoded(encoder, drawn, length)), kinds=kinds)


def _from_builtin(documents: Sequence[Document], length: int) -> HeldOut:
    rows = cut((document.ids for document in documents), length, builtin.ORIGINS["heldout"])
    return HeldOut(**vars(rows), kinds=tuple(document.kind for document in documents))


def _later_pieces(documents: Sequence[Document], length: int) -> Iterator[Document]:
    for start in range(length, max(len(document.ids) for document in documents), length):
        pieces = (replace(whole, ids=whole.ids[start : start + length]) for whole in documents)
        yield from (piece for piece in pieces if len(piece.ids))


def _together(first: HeldOut, second: HeldOut) -> HeldOut:
    return replace(
        first,
        rows=first.rows + second.rows,
        origin=" and ".join(filter(None, [first.origin, second.origin])),
        cut=first.cut + second.cut,
        kinds=first.kinds + second.kinds,
    )


def _long_enough(rows: HeldOut, length: int) -> HeldOut:
    if length > max(rows.longest, DEFAULT_LENGTH):
        raise DataError(
            f"The built-in held-out text has {rows.longest:,} tokens, too few for --max-length "
            f"{length:,}; repeating it would hide what fp8 costs.",
            "Give a text of that length with --data.",
        )
    return rows
