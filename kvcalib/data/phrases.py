"""Seeded text from the patterns in corpus/recall.yaml."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

_BLANK = re.compile(r"\{(.*?)\}")


@cache
def material() -> Any:
    return yaml.safe_load((files("kvcalib.data") / "corpus" / "recall.yaml").read_text("utf-8"))


@dataclass(frozen=True)
class Phrase:
    """A pattern with its blanks filled. `parts` are its fixed text and its values, by turns."""

    pattern: str
    parts: tuple[str, ...]

    @staticmethod
    def of(pattern: str, generator: random.Random) -> "Phrase":
        parts = _BLANK.split(pattern)
        parts[1::2] = [str(generator.choice(_choices(blank))) for blank in parts[1::2]]
        return Phrase(pattern, tuple(parts))

    def edited(self, share: float, generator: random.Random) -> "Phrase":
        """With about that share of its values drawn again."""
        pairs = zip(self.parts, Phrase.of(self.pattern, generator).parts, strict=True)
        parts = (new if generator.random() < share else old for old, new in pairs)
        return Phrase(self.pattern, tuple(parts))

    def __str__(self) -> str:
        return "".join(self.parts)


def paragraph(sentences: int, generator: random.Random) -> Phrase:
    return Phrase.of(" ".join(generator.sample(material()["sentences"], sentences)), generator)


def look_alikes(pattern: str, count: int, generator: random.Random) -> list[Phrase]:
    """No two have the same word in a blank."""
    parts = _BLANK.split(pattern)
    columns = [
        generator.sample(_choices(part), count) if n % 2 else [part] * count
        for n, part in enumerate(parts)
    ]
    return [Phrase(pattern, tuple(map(str, row))) for row in zip(*columns, strict=True)]


@cache
def _choices(blank: str) -> Sequence[object]:
    if blank.startswith("#"):
        return range(10 ** (len(blank) - 1), 10 ** len(blank))
    return blank.split("|") if "|" in blank else str(material()["words"][blank]).split(", ")
