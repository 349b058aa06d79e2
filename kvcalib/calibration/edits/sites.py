"""Where a layer's weights take an edit, and which kind.

No architecture is named here. Each plausible place and pairing is tried on the loaded layer with
random factors, and kept only if Q and K then come out changed by exactly that much.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from kvcalib.checkpoint import names
from kvcalib.runtime.forward import LayerStep

from .maps import HeadMap, LayerEdit, Site
from .rope import multiply_pairs

_TOLERANCE = 0.05  # of a pair's length; bfloat16 gives 0.01, and a wrong site about 1


@dataclass(frozen=True)
class Target:
    """A layer's sites, and its rotary `pairs`.

    If no norm follows the projections, they take any matrix. A norm without weights lets angles
    through, since they keep a head's length. One with weights takes gains, in its `norms`.
    """

    pairs: Tensor
    projections: tuple[Site, ...]
    norms: tuple[Site, ...] = ()
    gains: bool = True

    @property
    def angles(self) -> bool:
        return not self.norms

    @property
    def takes_any_matrix(self) -> bool:
        return self.gains and self.angles

    @property
    def has_k_bias(self) -> bool:
        return any(site.kind == "k" and site.is_bias for site in self.projections)

    @property
    def shared(self) -> bool:
        """Whether one norm serves all heads, which must then take the same factors."""
        return any(site.kind == "q" and len(site.channels) == 1 for site in self.norms)

    def multiplying(self, factors: Tensor) -> HeadMap:
        """The exact map with these complex factors, [kv_heads, pairs], on K."""
        identity = torch.eye(self.pairs.numel())
        q, k = (
            multiply_pairs(identity, self.pairs, each[:, None])
            for each in (1 / factors.conj(), factors)
        )
        return HeadMap(self.norms or self.projections, q, k)


def find_target(step: LayerStep) -> Target | None:
    """The target that leaves the most freedom, if any works in this layer."""
    module, (q, k) = step.layer.attention_module, _observe(step)
    random = torch.Generator().manual_seed(0)
    for target in _candidates(module, q.shape[1], k.shape[1], q.shape[2]):
        draws = torch.rand(2, 1 if target.shared else k.shape[1], q.shape[2] // 2, generator=random)
        factors = torch.polar(
            2 ** (2 * draws[0] * target.gains).round(), 3 * draws[1] * target.angles
        )
        # Both only grow: a weight that is stored as w - 1 loses its digits as it shrinks.
        trial = target.multiplying(factors.expand(k.shape[1], -1))
        trial = replace(trial, q=trial.k)
        with LayerEdit((trial,)).folded(module):
            seen = _observe(step)
        cases = zip((trial.q, trial.k), (q, k), seen, strict=True)
        if all(_matches(target.pairs, *case) for case in cases):
            return target
    return None


def _observe(step: LayerStep) -> tuple[Tensor, Tensor]:
    """Q and K of the batch's first row."""
    attention = step.attention()
    q, k = (x[0, : attention.lengths[0]].float().cpu() for x in (attention.q, attention.k))
    return q, k


def _matches(pairs: Tensor, matrices: Tensor, before: Tensor, after: Tensor) -> bool:
    """Pair by pair: a few huge channels would hide a fault in the rest."""
    by_head = matrices.repeat_interleave(before.shape[1] // len(matrices), 0)
    expected = torch.einsum("thd,hde->the", before, by_head)
    error, size = (x.square().sum((0, 1))[pairs].sum(0) for x in (after - expected, expected))
    return bool((error <= _TOLERANCE**2 * size).all())


def _candidates(module: Any, heads: int, kv_heads: int, dim: int) -> Iterator[Target]:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    pairings = list(_pairings(module.config, dim))
    layouts = list(_projection_sites(shapes, heads, kv_heads, dim))
    yield from (Target(pairs, sites) for sites in layouts for pairs in pairings)
    for norms in _norm_sites(shapes, dim):
        # The trial does not touch these projections. A fit, which does, is tried by itself.
        yield from (Target(pairs, next(iter(layouts), ()), norms) for pairs in pairings)
    yield from (Target(pairs, sites, gains=False) for sites in layouts for pairs in pairings)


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
    layouts = [(names.Q, q, names.K, k)]
    layouts += [(name, q, name, k + q.numel()) for name in names.FUSED_IN_TURN]
    layouts += [(name, by_head[:, 0], name, by_head[:, 1]) for name in names.FUSED_BY_HEAD]
    for q_name, q_channels, k_name, k_channels in layouts:
        axis = -1 if q_name in names.TRANSPOSED else 0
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
            for index, kind in enumerate(kinds)
            for norms in names.QK_NORMS
            for part in ("weight", "bias")
            if len(shapes.get(name := f"{norms[index]}.{part}", ())) == 1
        )
        if {site.kind for site in sites} == {"q", "k"}:
            yield sites
