"""A matrix for each head, and how it is folded into an attention module's parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn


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

    @property
    def is_bias(self) -> bool:
        return self.parameter.endswith(".bias")

    def read(self, value: Tensor) -> Tensor:
        """[..., heads, head_dim]."""
        rows = value.movedim(self.axis, 0)[self.channels.to(value.device)] + self.offset
        return rows.movedim((0, 1), (-2, -1))

    def write(self, value: Tensor, heads: Tensor) -> None:
        """Undo `read`, in place. Both move whole rows of a weight, which lie in one piece."""
        rows = heads.movedim((-2, -1), (0, 1)) - self.offset
        value.movedim(self.axis, 0)[self.channels.to(value.device)] = rows


@dataclass(frozen=True)
class HeadMap:
    """At `sites`, a head's queries become `q @ self.q`, and its keys `(k - k_mean) @ self.k`.

    The matrices are [kv_heads, head_dim, head_dim], and `k_mean` [kv_heads, head_dim].
    """

    sites: tuple[Site, ...]
    q: Tensor
    k: Tensor
    k_mean: Tensor | None = None

    def fold(self, parameter: str, value: Tensor) -> None:
        """Change the float32 `value` in place."""
        for site in (site for site in self.sites if site.parameter == parameter):
            heads, matrices = site.read(value), getattr(self, site.kind).to(value.device)
            if site.kind == "k" and site.is_bias and self.k_mean is not None:
                heads = heads - self.k_mean.to(value.device)
            # A norm that all heads share has the channels of one, and takes the first matrix.
            count = len(site.channels)
            matrices = matrices.repeat_interleave(max(1, count // len(matrices)), 0)[:count]
            site.write(value, torch.einsum("hde,...hd->...he", matrices, heads))


@dataclass(frozen=True)
class LayerEdit:
    """Maps that are applied one after another. With none, it changes nothing.

    `values` are what parameters come to once they are stored, where a `Store` has worked that out.
    """

    maps: tuple[HeadMap, ...] = ()
    values: Mapping[str, Tensor] = field(default_factory=dict)

    def then(self, *maps: HeadMap) -> "LayerEdit":
        return LayerEdit((*self.maps, *maps))

    @property
    def parameters(self) -> list[str]:
        """Their names inside the module, such as `k_proj.weight`."""
        return sorted({site.parameter for each in self.maps for site in each.sites})

    def to_bytes(self) -> bytes:
        """What tells it from any other edit."""
        return b"".join(each.k.numpy().tobytes() for each in self.maps)

    def apply(self, parameter: str, value: Tensor) -> Tensor:
        """A new tensor of the same dtype, computed in float32 and rounded once."""
        if parameter in self.values:
            return self.values[parameter].to(value.dtype)
        out = value.to(torch.float32, copy=True)
        for each in self.maps:
            each.fold(parameter, out)
        return out.to(value.dtype)

    @contextmanager
    def folded(self, module: nn.Module) -> Iterator[None]:
        """Within the block, the loaded attention module has this edit."""
        parameters = {name: module.get_parameter(name) for name in self.parameters}
        stock = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = self.apply(name, stock[name])
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = stock[name]
