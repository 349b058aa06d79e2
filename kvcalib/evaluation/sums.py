"""Measurements that add up over batches and ranks."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Sums:
    """Every field of a subclass is a tensor."""

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in names))

    def on_host(self) -> Self:
        return type(self)(*(getattr(self, field.name).cpu() for field in fields(self)))
