"""gpt-oss's MXFP4: stacked experts as `_blocks` of 32 values, with an exponent in `_scales`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.checkpoint.contents import Checkpoint

from .decode import power_of_two, unpack_fp4
from .matrix import Allowed, Matrix, Stored
from .scheme import SchemeLookup, WeightScheme

_SCHEME = WeightScheme("mxfp4", (1, 32), scale="scales", layout="blocks")


def schemes(checkpoint: Checkpoint) -> SchemeLookup:
    """vLLM quantises the experts and nothing else, whatever the config lists."""
    return lambda module: _SCHEME if module.endswith("_blocks") else None


@dataclass(frozen=True)
class Blocks(Matrix):
    """Stored as [experts, out, in / 32, 16], and used as [experts, in, out]."""

    @property
    def name(self) -> str:
        return self.header.name.removesuffix("_blocks")

    def decode(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        blocks, exponents = stored[self.header.name], stored[self.companion_name("scales")]
        stack = blocks.new_empty(len(blocks), *self.shape[::-1], dtype=dtype)
        for expert, own, exponent in zip(stack, blocks, exponents, strict=True):
            expert.copy_(
                unpack_fp4(own, dtype).mul_(power_of_two(exponent)[..., None]).flatten(1).T
            )
        return stack

    @property
    def _has_its_axes(self) -> bool:
        return self.header.shape[3:] == (16,)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.header.shape[1], self.header.shape[2] * 32

    def _companions(self) -> dict[str, Allowed]:
        return {"scales": (("U8",), [self.header.shape[:3]])}
