"""A layer's scales.

A scale is a divisor: the cache holds fp8(x / scale), and reads back as stored * scale.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["q", "k", "v"]
KINDS: tuple[Kind, ...] = ("q", "k", "v")


@dataclass(frozen=True)
class LayerScales:
    """Each scale has one value, or one per KV head."""

    layer: int
    k_scale: tuple[float, ...] = (1.0,)
    v_scale: tuple[float, ...] = (1.0,)
    q_scale: tuple[float, ...] = (1.0,)

    def of(self, kind: Kind) -> tuple[float, ...]:
        return {"q": self.q_scale, "k": self.k_scale, "v": self.v_scale}[kind]

    def times(self, factor: float) -> "LayerScales":
        scaled = (tuple(value * factor for value in self.of(kind)) for kind in ("k", "v", "q"))
        return LayerScales(self.layer, *scaled)
