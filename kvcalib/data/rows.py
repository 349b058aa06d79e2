"""Rows of token ids, with an account of where they came from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .novelty import row_hash

Row = NDArray[np.int32]

_FEWEST_ROWS = 8  # a digest of fewer could confirm a guess at them


@dataclass(frozen=True)
class Rows:
    """`origin` names the source without its path. `skipped` rows were null or blank.

    `left_out` counts the rows that lost each kind of content, such as "tool calls". With
    `positions`, the tokens stand there rather than at 0, 1, 2 and so on. `sources` has each
    row's source, if the user gave it. `unreadable` lines of the sources were not JSON.
    """

    rows: tuple[Row, ...]
    origin: str
    skipped: int = 0
    cut: int = 0
    left_out: Mapping[str, int] = field(default_factory=dict)
    positions: tuple[Row, ...] | None = None
    sources: tuple[str, ...] = ()
    unreadable: int = 0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def longest(self) -> int:
        return max(map(len, self.rows))

    @property
    def places(self) -> tuple[Row, ...]:
        """Each token's position."""
        return self.positions or tuple(np.arange(len(row), dtype=np.int32) for row in self.rows)

    @property
    def reach(self) -> int:
        """One past the last position."""
        return max(int(row[-1]) for row in self.places) + 1

    def sha256(self) -> str:
        """Of each row's length and then its ids, as little-endian 32-bit integers."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(len(row).to_bytes(4, "little") + row.astype("<i4").tobytes())
        return digest.hexdigest()

    def unordered_sha256(self) -> str:
        return Rows(tuple(sorted(self.rows, key=np.ndarray.tobytes)), "").sha256()

    def source_digests(self) -> list[dict[str, object] | None]:
        """For each of the user's sources, a count and a digest that its rows can be known by."""
        groups: dict[str, list[Row]] = {}
        for source, row in zip(self.sources, self.rows, strict=False):
            groups.setdefault(source, []).append(row)
        return [
            {"rows": len(rows), "sha256": Rows(tuple(rows), "").unordered_sha256()}
            if len(set(map(row_hash, rows))) >= _FEWEST_ROWS
            else None
            for rows in groups.values()
        ]

    def hashes(self) -> list[str]:
        return [row_hash(row) for row in self.rows]

    def __str__(self) -> str:
        counts = {"skipped as blank": self.skipped, "cut short": self.cut}
        counts["left out as not JSON"] = self.unreadable
        counts |= {f"with {kind} left out": n for kind, n in sorted(self.left_out.items())}
        notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        text = f"{self.tokens:,} tokens in {len(self.rows):,} rows of {self.origin}"
        return f"{text} ({notes})" if notes else text
