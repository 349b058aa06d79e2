"""A Linear on the fp8 matrix units, as engines run FP8 weights with FP8 activations."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kvcalib.attention import kernel_for

_ALIGNMENT = 16  # of both sizes of a weight, in cuBLAS


@dataclass(frozen=True)
class Fp8Weight:
    """The stored [out, in] values, and their float32 scale: [1, 1], or [1, out]."""

    values: Tensor
    scale: Tensor

    def can_stand_in(self, module: nn.Module) -> bool:
        return (
            kernel_for(self.values.device) == "triton"
            and type(module).forward is nn.Linear.forward
            and module.weight.dtype == torch.bfloat16
            and module.weight.shape == self.values.shape
            and not any(size % _ALIGNMENT for size in self.values.shape)
        )

    def times(self, x: Tensor, x_scale: Tensor, bias: Tensor | None) -> Tensor:
        """`x` is fp8 [tokens, in], and its scale [1, 1] or [tokens, 1]."""
        scale = self.scale
        if x_scale.numel() > 1 or scale.numel() > 1:  # torch takes both by row, or neither
            x_scale = x_scale.expand(len(x), 1).contiguous()
            scale = scale.expand(1, len(self.values)).contiguous()
        return torch._scaled_mm(x, self.values.T, x_scale, scale, bias, out_dtype=torch.bfloat16)
