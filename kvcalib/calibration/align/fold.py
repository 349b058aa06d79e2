"""Where a layer's turns can be folded into its weights.

No architecture is named here. Each plausible place and pairing is tried on the loaded layer with
random turns, and kept only if Q and K then come out turned by exactly that much.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from kvcalib.errors import UnsupportedError
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.runner import LayerDone, Runner, Trial

_TOLERANCE = 0.05  # of a pair's length; bfloat16 gives 0.01, and a wrong fold about 1


@dataclass(frozen=True)
class Site:
    """A parameter of the attention module that holds Q's or K's channels.

    `channels` [heads, head_dim] indexes its `axis`. It multiplies by its value plus `offset`.
    """

    parameter: str
    kind: Literal["q", "k"]
    channels: Tensor
    axis: int = 0
    offset: float = 0.0


@dataclass(frozen=True)
class Fold:
    """`pairs` is [2, head_dim / 2]. With `shared`, all heads must take the same turns."""

    sites: tuple[Site, ...]
    pairs: Tensor
    gains: bool
    angles: bool
    shared: bool = False


@dataclass(frozen=True)
class Turned:
    """A layer's fold, with K's complex turns [kv_heads, pairs]."""

    fold: Fold
    turns: Tensor

    def factors(self, kind: str, heads: int) -> Tensor:
        turns = self.turns if kind == "k" else 1 / self.turns.conj()
        return turns.repeat_interleave(max(1, heads // len(turns)), 0)[:heads]

    def apply(self, parameter: str, value: Tensor) -> Tensor:
        """A new tensor of the same dtype, computed in float32 and rounded once."""
        out = value.to(torch.float32, copy=True)
        for site in self.fold.sites:
            if site.parameter == parameter:
                view, channels = out.movedim(site.axis, -1), site.channels.to(value.device)
                factors = self.factors(site.kind, len(channels)).to(value.device)
                turned = turn(view[..., channels] + site.offset, self.fold.pairs, factors)
                view[..., channels] = turned - site.offset
        return out.to(value.dtype)


def turn(x: Tensor, pairs: Tensor, factors: Tensor) -> Tensor:
    """Multiply each pair of channels by a complex factor, which broadcasts over [..., pairs]."""
    first, second = pairs.to(x.device)
    a, b, cos, sin = x[..., first], x[..., second], factors.real, factors.imag
    halves = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return halves[..., torch.cat([first, second]).argsort()]


def find_fold(runner: Runner, trial: Trial) -> Fold | None:
    """The freest fold that commutes in this layer; None where layers share a cache."""
    donors = runner.checkpoint.decoder.kv_sharing
    if trial.layer in donors or trial.layer in donors.values():
        return None
    module = runner.attention_module(trial.layer)
    q, k = _observe(trial)
    random = torch.Generator().manual_seed(0)
    for fold in _candidates(module, q.shape[1], k.shape[1], q.shape[2]):
        draws = torch.rand(2, 1 if fold.shared else k.shape[1], q.shape[2] // 2, generator=random)
        turns = torch.polar(2 ** (2 * draws[0] * fold.gains), 3 * draws[1] * fold.angles)
        turned = Turned(fold, turns.expand(k.shape[1], -1))
        with _folded(module, turned):
            seen = _observe(trial)
        if all(_matches(turned, *case) for case in zip("qk", (q, k), seen, strict=True)):
            return fold
    raise UnsupportedError(
        f"No edit of layer {trial.layer}'s weights turns its Q and K and leaves all else alone.",
        "Calibrate this model without --align.",
    )


def _observe(trial: Trial) -> tuple[Tensor, Tensor]:
    seen: list[Tensor] = []

    def attend(attention: Attention) -> Tensor:
        seen.extend(x[: attention.lengths[0]].float() for x in (attention.q[0], attention.k[0]))
        raise LayerDone

    trial.run(attend)
    return seen[0], seen[1]


def _matches(turned: Turned, kind: str, before: Tensor, after: Tensor) -> bool:
    """Pair by pair: a few huge channels would hide a fault in the rest."""
    pairs = turned.fold.pairs
    expected = turn(before, pairs, turned.factors(kind, before.shape[1]).to(before.device))
    error, size = (x.square().sum((0, 1)).cpu()[pairs].sum(0) for x in (after - expected, expected))
    return bool((error <= _TOLERANCE**2 * size).all())


@contextmanager
def _folded(module: Any, turned: Turned) -> Iterator[None]:
    parameters = {
        site.parameter: module.get_parameter(site.parameter) for site in turned.fold.sites
    }
    stock = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = turned.apply(name, stock[name])
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = stock[name]


def _candidates(module: Any, heads: int, kv_heads: int, dim: int) -> Iterator[Fold]:
    """Into the projections if no norm follows them. A norm with weights takes gains only, in those
    weights; one without takes angles only, since a turn keeps a head's length."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    pairings = list(_pairings(module.config, dim))
    projections = list(_projection_sites(shapes, heads, kv_heads, dim))
    for sites in projections:
        yield from (Fold(sites, pairs, gains=True, angles=True) for pairs in pairings)
    for sites in _norm_sites(shapes, dim):
        shared = len(sites[0].channels) < heads
        yield from (Fold(sites, pairs, True, False, shared) for pairs in pairings)
    for sites in projections:
        yield from (Fold(sites, pairs, gains=False, angles=True) for pairs in pairings)


def _pairings(config: Any, dim: int) -> Iterator[Tensor]:
    """Halves of the rotary channels, as in Llama, or neighbours, as in GPT-J. Channels that do not
    rotate may pair in any way."""
    factor = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1)
    channels = torch.arange(dim)
    for rotary in dict.fromkeys((int(dim * factor) // 2 * 2, dim)):
        yield torch.cat([channels[:rotary].view(2, -1), channels[rotary:].view(-1, 2).T], 1)
    yield channels.view(-1, 2).T


def _projection_sites(
    shapes: Mapping[str, torch.Size], heads: int, kv_heads: int, dim: int
) -> Iterator[tuple[Site, ...]]:
    q, k = torch.arange(heads * dim).view(-1, dim), torch.arange(kv_heads * dim).view(-1, dim)
    by_head = torch.arange(3 * heads * dim).view(heads, 3, dim)
    layouts = (
        ("q_proj", q, "k_proj", k, 0),
        ("qkv_proj", q, "qkv_proj", k + q.numel(), 0),
        ("c_attn", q, "c_attn", k + q.numel(), -1),
        ("query_key_value", by_head[:, 0], "query_key_value", by_head[:, 1], 0),
    )
    for q_name, q_channels, k_name, k_channels, axis in layouts:
        sites = [Site(f"{q_name}.{part}", "q", q_channels, axis) for part in ("weight", "bias")]
        sites += [Site(f"{k_name}.{part}", "k", k_channels, axis) for part in ("weight", "bias")]
        present = tuple(site for site in sites if site.parameter in shapes)
        fits = all(site.channels.max() < shapes[site.parameter][axis] for site in present)
        if {site.kind for site in present} == {"q", "k"} and fits:
            yield present


def _norm_sites(shapes: Mapping[str, torch.Size], dim: int) -> Iterator[tuple[Site, ...]]:
    """Gemma's norms multiply by one plus their weight."""
    kinds: tuple[Literal["q", "k"], ...] = ("q", "k")
    for offset in (0.0, 1.0):
        sites = tuple(
            Site(
                name,
                kind,
                torch.arange(shapes[name][0]).view(-1, dim),
                0,
                offset * (part == "weight"),
            )
            for kind in kinds
            for norm in ("norm", "layernorm")
            for part in ("weight", "bias")
            if len(shapes.get(name := f"{kind}_{norm}.{part}", ())) == 1
        )
        if {site.kind for site in sites} == {"q", "k"}:
            yield sites
