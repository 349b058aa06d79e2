"""The built-in task: tell look-alike notes apart in a long text, and copy each one out.

The notes share their wording, and differ in a key and in every value. They stand among other
sentences. The row ends with them again, in another order. A value is right if each of its tokens
is the likeliest, given the true ones before it.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, product, takewhile
from operator import eq
from typing import Any

import numpy as np

from kvcalib.data.phrases import Phrase, look_alikes, material, paragraph
from kvcalib.errors import OptionError

from .paired import Marks
from .preflight import RETRIEVAL
from .questions import Forced, Questions, Replies

DEPTHS = ("0-20%", "20-40%", "40-60%", "60-80%", "80-100%")  # of the text, from its start
_MOST_LENGTHS, _SHORTEST = 4, 256
_FLOOR = 0.5


@dataclass(frozen=True)
class _Answer:
    """`tokens` are its place among the scored tokens of its row."""

    row: int
    length: int
    depth: str
    tokens: slice


@dataclass(frozen=True)
class _Note:
    """Each of its `values`, which follow its key, takes those tokens of `ids`."""

    ids: list[int]
    values: list[range]


@dataclass(frozen=True)
class Retrieval:
    questions: Questions
    answers: tuple[_Answer, ...]

    @staticmethod
    def of(tokenizer: Any, longest: int, rows: int, seed: int) -> "Retrieval":
        """So many `rows` at each length."""
        writer = _Writer(tokenizer, random.Random(seed))
        shortest = min(longest, max(_SHORTEST, writer.room_for_two()))
        halved = (-(-longest // 2**n) for n in reversed(range(_MOST_LENGTHS)))
        lengths = [length for length in halved if length >= shortest]
        forced: list[Forced] = []
        answers: list[_Answer] = []
        for row, (length, _) in enumerate(product(lengths, range(rows))):
            question, places = writer.row(length, first_depth=row)
            forced.append(question)
            answers += [_Answer(row, length, depth, tokens) for depth, tokens in places]
        return Retrieval(Questions(tuple(forced)), tuple(answers))

    def mark(self, replies: Replies) -> list[list[Marks]]:
        """The whole, each length, each depth, and each depth at each length."""
        lengths = sorted({answer.length for answer in self.answers})
        parts = [(None, None), *product(lengths, [None]), *product([None, *lengths], DEPTHS)]
        return [[marks for part in parts if (marks := self._marks(replies, *part)).items]]

    def _marks(self, replies: Replies, length: int | None, depth: str | None) -> Marks:
        own = [a for a in self.answers if length in (None, a.length) and depth in (None, a.depth)]
        words = [length and f"{length:,} tokens", depth and f"depth {depth}"]
        return Marks(
            name=", ".join(word for word in words if word) or RETRIEVAL,
            metric="exact_match",
            items=[float(replies.likeliest[a.row][a.tokens].all()) for a in own],
            rows=[a.row for a in own],
            floor=_FLOOR,
            length=length,
            depth=depth,
        )


class _Writer:
    """Each line is tokenised alone, so that a note has the same tokens in both its places."""

    def __init__(self, tokenizer: Any, generator: random.Random) -> None:
        self._random = generator
        self._encode = partial(tokenizer.encode, add_special_tokens=False)
        plain, whole = self._encode("The"), tokenizer.encode("The")
        self._start = whole[: whole.index(plain[0])]  # a BOS, if the model has one
        self._filler: list[list[int]] = []

    def row(self, length: int, first_depth: int) -> tuple[Forced, list[tuple[str, slice]]]:
        """A row of exactly `length` tokens, with each answer's depth and place."""
        notes = self._notes(length)
        depths = [(first_depth + n) % len(DEPTHS) for n in range(len(notes))]
        self._random.shuffle(depths)
        shares = [(depth + self._random.random()) / len(DEPTHS) for depth in depths]
        asked: list[int] = []
        places = []
        for note, depth in zip(notes, depths, strict=True):
            at = len(asked)
            places += [(DEPTHS[depth], slice(at + v.start, at + v.stop)) for v in note.values]
            asked += note.ids
        text = self._text(notes, shares, length - len(self._start) - len(asked))
        ids = np.array([*self._start, *text, *asked], np.int32)
        return Forced(ids, length - len(asked)), places

    def room_for_two(self) -> int:
        """A length at which there are notes to tell apart, whatever their values."""
        return 6 * len(self._note(Phrase.of(material()["note"], self._random)).ids)

    def _notes(self, length: int) -> list[_Note]:
        """One for each depth, or as many as leave a quarter of the row to the text."""
        notes = list(map(self._note, look_alikes(material()["note"], len(DEPTHS), self._random)))
        if len(self._start) + 2 * len(notes[0].ids) > length:
            enough = max(_SHORTEST, 4 * len(notes[0].ids))
            raise OptionError(
                f"A row of {length:,} tokens has no room for a note to retrieve.",
                f"Allow {enough} or more, with --max-length and any --max-model-len.",
            )
        tokens = np.cumsum([2 * len(note.ids) for note in notes])
        return notes[: max(1, int((tokens <= 3 / 4 * length).sum()))]

    def _note(self, phrase: Phrase) -> _Note:
        ids = self._encode(f"{phrase}\n")
        starts = ("".join(phrase.parts[:n]).rstrip() for n in range(3, len(phrase.parts)))
        edges = [_shared(ids, self._encode(start)) for start in starts]
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return _Note(ids, [range(start, max(stop, start + 1)) for start, stop in pairs])

    def _text(self, notes: Sequence[_Note], shares: Sequence[float], length: int) -> list[int]:
        """Sentences, with each note that share of the way through them."""
        sentences = list(self._sentences(length - sum(len(note.ids) for note in notes)))
        places = [*((n + 0.5) / len(sentences) for n in range(len(sentences))), *shares]
        pieces = [*sentences, *(note.ids for note in notes)]
        return list(chain.from_iterable(pieces[n] for n in np.argsort(places)))

    def _sentences(self, tokens: int) -> Iterator[list[int]]:
        """Exactly so many tokens: one sentence loses its start. Rows share them, to save time."""
        self._random.shuffle(self._filler)
        for n in count():
            if tokens <= 0:
                return
            if n == len(self._filler):
                self._filler.append(self._encode(f"{paragraph(1, self._random)}\n"))
            yield self._filler[n][-tokens:]
            tokens -= len(self._filler[n])


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens at the start are the same."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))
