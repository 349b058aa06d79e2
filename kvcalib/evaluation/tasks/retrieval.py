"""The built-in task: find the values of keys that are spread through a long text.

A row is generated sentences, among which stand facts such as "Remember: the metal that Zoe collects
is zinc." It ends with the facts again, in another order. An answer is right if each token of its
value is the likeliest. The first one only shows the model the pattern, and is not marked.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, product, takewhile
from operator import eq
from typing import Any

import numpy as np

from kvcalib.errors import OptionError

from .paired import Marks
from .preflight import RETRIEVAL
from .questions import Forced, Questions, Replies

DEPTHS = ("0-20%", "20-40%", "40-60%", "60-80%", "80-100%")  # of the text, from its start
_MOST_LENGTHS, _SHORTEST = 4, 256
_FLOOR = 0.5
_MARK = "Remember: "

NAMES = (
    "Alice", "Carlos", "Diana", "Emma", "Felix", "Grace", "Hugo", "Ivan", "Julia", "Leo", "Maya",
    "Nora", "Oscar", "Paula", "Victor", "Zoe",
)  # fmt: skip

# Each key, and the values that it may have. In a row, each is of another kind: among values of one
# kind, a small model misses distant ones even with a 16-bit cache, and any rounding tips it.
FACTS = {
    "the animal that {name} keeps is the": (
        "camel dolphin eagle giraffe leopard otter parrot penguin squirrel tiger turtle zebra"
    ),
    "the colour that {name} likes is": (
        "beige brown crimson indigo maroon pink purple scarlet teal turquoise violet yellow"
    ),
    "the country that {name} visited is": (
        "Belgium Brazil Chile Egypt Iceland Kenya Mexico Morocco Nepal Peru Portugal Thailand"
    ),
    "the dish that {name} cooks is": (
        "chili curry noodles pancakes pasta pizza porridge salad soup stew sushi tacos"
    ),
    "the flower that {name} picked is the": (
        "carnation daisy iris jasmine lavender lilac lily lotus orchid poppy sunflower tulip"
    ),
    "the fruit that {name} grows is the": (
        "avocado banana cherry coconut grape lemon mango melon peach pear pineapple plum"
    ),
    "the instrument that {name} plays is the": (
        "accordion banjo cello clarinet drum flute guitar harp piano saxophone trumpet violin"
    ),
    "the language that {name} speaks is": (
        "Arabic Danish Dutch Finnish Greek Hebrew Hindi Hungarian Korean Polish Russian Turkish"
    ),
    "the metal that {name} collects is": (
        "aluminum brass bronze chromium cobalt copper nickel platinum steel titanium tungsten zinc"
    ),
    "the sport that {name} enjoys is": (
        "baseball boxing cricket cycling golf hockey rugby skiing surfing tennis volleyball polo"
    ),
    "the subject that {name} studies is": (
        "algebra anatomy astronomy biology chemistry economics geology geometry law philosophy "
        "physics psychology"
    ),
}

# One from each makes a sentence to go between the facts.
SENTENCE = (
    ("The", "A", "One", "Another"),
    ("baker", "child", "doctor", "driver", "farmer", "painter", "sailor", "teacher", "traveller"),
    ("asked about", "came back to", "looked at", "sat beside", "waited near", "walked past"),
    ("the busy", "the distant", "the empty", "the narrow", "the old", "the quiet", "the small"),
    ("bridge", "field", "garden", "harbour", "market", "river", "road", "school", "station"),
    ("after lunch", "at night", "before the rain", "for a while", "in the morning"),
)


@dataclass(frozen=True)
class _Answer:
    """`tokens` are its place among the scored tokens of its row."""

    row: int
    length: int
    depth: str
    tokens: slice


@dataclass(frozen=True)
class _Line:
    """A key and its value, which takes the tokens `value` of `ids`."""

    ids: list[int]
    value: range


@dataclass(frozen=True)
class Retrieval:
    questions: Questions
    answers: tuple[_Answer, ...]

    @staticmethod
    def of(tokenizer: Any, longest: int, rows: int, seed: int) -> "Retrieval":
        """So many `rows` at each length."""
        writer = _Writer(tokenizer, random.Random(seed))
        halved = (-(-longest // 2**n) for n in reversed(range(_MOST_LENGTHS)))
        lengths = [length for length in halved if length >= min(longest, _SHORTEST)]
        forced: list[Forced] = []
        answers: list[_Answer] = []
        for row, (length, _) in enumerate(product(lengths, range(rows))):
            question, places = writer.row(length, first_depth=len(answers))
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
    """Each line is tokenised alone, so that a key's two lines have the same tokens."""

    def __init__(self, tokenizer: Any, generator: random.Random) -> None:
        self._random = generator
        self._encode = cache(lambda text: tokenizer.encode(text, add_special_tokens=False))
        plain, whole = self._encode("The"), tokenizer.encode("The")
        self._start = whole[: whole.index(plain[0])]  # a BOS, if the model has one

    def row(self, length: int, first_depth: int) -> tuple[Forced, list[tuple[str, slice]]]:
        """A row of exactly `length` tokens, with each answer's depth and place."""
        lines = self._lines(length)
        marked = lines[1:] or lines
        depths = [(first_depth + n) % len(DEPTHS) for n in range(len(marked))]
        self._random.shuffle(depths)
        shares = [self._random.random()] * (len(lines) - len(marked))
        shares += [(depth + self._random.random()) / len(DEPTHS) for depth in depths]
        asked = [token for line in lines for token in line.ids]
        text = self._text(lines, shares, length - len(self._start) - len(asked))
        places, at = [], len(asked) - sum(len(line.ids) for line in marked)
        for line, depth in zip(marked, depths, strict=True):
            places.append((DEPTHS[depth], slice(at + line.value.start, at + line.value.stop)))
            at += len(line.ids)
        ids = np.array([*self._start, *text, *asked], np.int32)
        return Forced(ids, length - len(asked)), places

    def _lines(self, length: int) -> list[_Line]:
        """As many as leave a third of the row to the text, and at least one."""
        keys, names = (self._random.sample(list(each), len(FACTS)) for each in (FACTS, NAMES))
        lines = [
            self._line(_MARK + key.format(name=name), self._random.choice(FACTS[key].split()))
            for key, name in zip(keys, names, strict=True)
        ]
        if len(self._start) + 2 * len(lines[0].ids) > length:
            enough = max(_SHORTEST, 4 * len(lines[0].ids))
            raise OptionError(
                f"A row of {length:,} tokens has no room for a key to retrieve.",
                f"Allow {enough} or more, with --max-length and any --max-model-len.",
            )
        tokens = np.cumsum([2 * len(line.ids) for line in lines])
        return lines[: max(1, int((tokens <= 2 / 3 * length).sum()))]

    def _line(self, key: str, value: str) -> _Line:
        ids = self._encode(f"{key} {value}.\n")
        start = _shared(ids, self._encode(key))
        stop = _shared(ids, self._encode(f"{key} {value}"))
        return _Line(ids, range(start, stop if stop > start else len(ids)))

    def _text(self, lines: Sequence[_Line], shares: Sequence[float], length: int) -> list[int]:
        """Sentences, with each line that share of the way through them."""
        sentences = list(self._sentences(length - sum(len(line.ids) for line in lines)))
        places = [*((n + 0.5) / len(sentences) for n in range(len(sentences))), *shares]
        pieces = [*sentences, *(line.ids for line in lines)]
        return list(chain.from_iterable(pieces[n] for n in np.argsort(places)))

    def _sentences(self, tokens: int) -> Iterator[list[int]]:
        """Exactly so many tokens: one sentence loses its start."""
        while tokens > 0:
            ids = self._encode(" ".join(map(self._random.choice, SENTENCE)) + ".\n")[-tokens:]
            tokens -= len(ids)
            yield ids


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens at the start are the same."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))
