"""Faults to plant in a server's attention. Each maker takes (shape, strength, seed).

The seed picks the place and the damage, so one seed at several strengths is one fault growing.
Strengths from 0.1 to 1 run from harmless to plain for most seeds.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random

import torch
from torch import Tensor

_NOISE_PERIOD = 1021
_NARROWEST_BAND = 64
_SINK_TOKENS = 4
_GENERATED, _SEQUENCES = 1024, 4  # what the check is to ask for


@dataclass(frozen=True)
class Shape:
    """`length` is that of the longest row that will be checked."""

    layers: int
    kv_heads: int
    length: int


@dataclass(frozen=True)
class Fault:
    """What a server gets wrong. The default is a sound server.

    `cache(layer, k, v, positions)` changes what is read from the cache. K and V are fresh float32
    copies of all of it, [batch, kv_heads, tokens, dim], and `positions` is [tokens].
    It starts `after` so many generated tokens: 0 takes in prefill. It may keep to a batch's `row`.
    `touches` is the positions at which its true KL is taken.
    """

    name: str = "sound"
    touches: range = range(sys.maxsize)
    cache: Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    sees_last: int | None = None
    keeps_first: int = 0  # beside the last
    after: int = 0
    row: int | None = None

    def strikes(self, generated: Tensor) -> Tensor:
        """[batch, queries], from how many tokens had been generated at each."""
        rows = torch.arange(len(generated), device=generated.device)[:, None]
        return (generated >= self.after) & (rows == (rows if self.row is None else self.row))

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[batch, 1, queries, keys], from their positions."""
        distance = queries[:, None, :, None] - keys
        kept = (keys < self.keeps_first) | (distance < (self.sees_last or len(keys)))
        return (distance >= 0) & kept


SOUND = Fault()


def in_head(shape: Shape, strength: float, seed: int) -> Fault:
    """One KV head of every layer, as when a kernel indexes heads wrongly."""
    head = Random(seed).randrange(shape.kv_heads)
    return _damaged(f"head {head}", 2 * strength, seed, heads=slice(head, head + 1))


def in_layer(shape: Shape, strength: float, seed: int) -> Fault:
    layer = Random(seed).randrange(shape.layers)
    return _damaged(f"layer {layer}", 3 * strength, seed, layer=layer)


def in_band(shape: Shape, strength: float, seed: int) -> Fault:
    """What is cached for some positions. Its KL is taken within them, where it is greatest."""
    random, least = Random(seed), min(_NARROWEST_BAND, shape.length // 4)
    width = random.randint(least, shape.length // 2)
    start = random.randint(1, shape.length - width)
    band = range(start, start + width)
    return _damaged(f"positions {start}-{band[-1]}", strength, seed, band=band, touches=band)


def start_corrupted(shape: Shape, strength: float, seed: int) -> Fault:
    """Up to a quarter of the row. Odd seeds spare the tokens that every head rests on."""
    band = range(seed % 2 * _SINK_TOKENS, Random(seed).randint(8, shape.length // 4))
    touches = range(band.start, sys.maxsize)
    return _damaged(f"positions {band[0]}-{band[-1]}", strength, seed, band=band, touches=touches)


def start_dropped(shape: Shape, strength: float, seed: int) -> Fault:
    """A window that hides 5% to 90% of the longest row. Odd seeds keep the very first tokens."""
    hidden = max(0.05, min(0.9, strength * Random(seed).uniform(0.7, 1)))
    last, first = round(shape.length * (1 - hidden)), seed % 2 * _SINK_TOKENS
    name = f"sees the first {first} and last {last} tokens"
    return Fault(name, range(first + last, sys.maxsize), sees_last=last, keeps_first=first)


def late_in_decode(shape: Shape, strength: float, seed: int) -> Fault:
    """From the 96th to the 896th generated token on, or sooner if the row is short."""
    most = _GENERATED if shape.length >= _GENERATED else shape.length * 3 // 4
    after = Random(seed).randint(min(96, most // 4), most * 7 // 8)
    fault = _damaged(f"after {after} tokens", strength, seed, touches=range(after, most))
    return replace(fault, after=after)


def late_in_one_row(shape: Shape, strength: float, seed: int) -> Fault:
    fault, row = late_in_decode(shape, strength, seed), seed % _SEQUENCES
    return replace(fault, name=f"row {row}, {fault.name}", row=row)


MAKERS: dict[str, Callable[[Shape, float, int], Fault]] = {
    "head": in_head,
    "layer": in_layer,
    "band": in_band,
    "start corrupted": start_corrupted,
    "start dropped": start_dropped,
    "late": late_in_decode,
    "late in one row": late_in_one_row,
}


def _damaged(
    place: str,
    size: float,
    seed: int,
    *,
    layer: int | None = None,
    heads: slice = slice(None),
    band: range = SOUND.touches,
    touches: range = SOUND.touches,
) -> Fault:
    """K or V is read at too large a scale, or with noise of `size` times its own size."""
    random = Random(f"damage {seed}")
    kind, noisy = random.choice("KV"), random.random() < 0.5

    def damage(index: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if layer in (None, index):
            part = (k if kind == "K" else v)[:, heads, band.start : band.stop]
            if noisy:
                # Fixed for each position, so that prefill, decode and every batch read the same.
                table = _noise(seed + index, part.shape[1], part.shape[3], part.device)
                noise = table[:, positions[band.start : band.stop] % _NOISE_PERIOD]
                part += size * part.square().mean(-1, keepdim=True).sqrt() * noise
            else:
                part *= 1 + size
        return k, v

    how = f"noise of {size:.3g}" if noisy else f"times {1 + size:.3g}"
    return Fault(f"{place}: {kind} {how}", touches, damage)


@lru_cache(maxsize=128)
def _noise(seed: int, heads: int, dim: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(heads, _NOISE_PERIOD, dim, generator=generator).to(device)
