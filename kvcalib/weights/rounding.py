"""An 8-bit matrix product: its activations, quantised and scaled back, and the fp8 units."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from kvcalib.attention import kernel_for
from kvcalib.cache_format import E4M3

from .scheme import Inputs

_SMALLEST_FP8_SCALE = 1 / (E4M3.largest * 512)  # vLLM 0.35, input_quant_fp8.py
_TINY = torch.finfo(torch.float32).tiny
_ELEMENTS_AT_ONCE = 1 << 26  # bounds the float32 copy at 256 MB
ALIGNMENT = 16  # of both sizes of a weight, for cuBLAS and for product.py


@dataclass(frozen=True)
class Rounding:
    """Maps [..., channels] to the same shape and dtype. No token's result depends on another's.

    `matrix` names the fused matrix that the engine puts this weight in, such as Q, K and V's.
    `scales` and `zero_points` are the static input parameters of every weight in that matrix.
    """

    inputs: Inputs
    matrix: str
    scales: tuple[Tensor, ...] = ()
    zero_points: tuple[Tensor, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        channels = x.shape[-1]
        width = min(self.inputs.group or channels, channels)
        if channels % width:
            return self(torch.nn.functional.pad(x, (0, -channels % width)))[..., :channels]
        groups = x.reshape(-1, width)
        if self.inputs.element == "fp8" and kernel_for(x.device) == "triton":
            return self._by_kernel(groups, x.dtype)[0].view(x.shape)
        rounded = torch.empty_like(groups)
        step = max(1, _ELEMENTS_AT_ONCE // width)
        for part, out in zip(groups.split(step), rounded.split(step), strict=True):
            self._round(part, out)
        return rounded.view(x.shape)

    def to_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """On a GPU: [tokens, channels], and scales of [1 or tokens, 1] or [tokens, groups]."""
        x = x.flatten(0, -2)
        groups = x.reshape(-1, self.inputs.group or x.shape[1])
        values, scales = self._by_kernel(groups, torch.float8_e4m3fn)
        scales = self._static[0][:, None] if self.inputs.static else scales.view(len(x), -1)
        return values.view(x.shape), scales

    def _by_kernel(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        from .kernel import round_groups

        static = self._static[0] if self.inputs.static else None
        return round_groups(groups, static, _SMALLEST_FP8_SCALE, dtype)

    def _round(self, x: Tensor, out: Tensor) -> None:
        # The scale is float32 and not 0-d, so the product is float32 without first copying x.
        scale, zero_point = self._static if self.inputs.static else self._dynamic(x)
        steps = x * scale.reciprocal()
        if self.inputs.element == "fp8":
            steps = steps.clamp_(-E4M3.largest, E4M3.largest).to(getattr(torch, E4M3.torch_dtype))
        elif zero_point is None:
            steps.round_().clamp_(-128, 127)
        else:
            steps.round_().clamp_(-128 - zero_point, 127 - zero_point)
        out.copy_(steps).mul_(scale)

    def _dynamic(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        low, high = (bound.float() for bound in x.aminmax(dim=-1, keepdim=True))
        if not self.inputs.symmetric:
            scale = ((high - low) / 255).clamp_(min=_TINY)
            return scale, (-128 - low / scale).round_()
        amax = torch.maximum(high, -low)
        if self.inputs.element == "fp8":
            return (amax / E4M3.largest).clamp_(min=_SMALLEST_FP8_SCALE), None
        return (amax / 127).clamp_(min=_TINY), None

    @cached_property
    def _static(self) -> tuple[Tensor, Tensor | None]:
        """One range that covers every part's (vLLM 0.35, kernels/linear/scaled_mm/cutlass.py)."""
        scales = _joined(self.scales)
        if not self.zero_points:
            scale = scales.amax(0, keepdim=True)
            # A scale of 0 or less would silently zero every input, whereas NaN stops the run.
            return scale.where(scale > 0, torch.nan), None
        zero_points = _joined(self.zero_points)
        high = (scales * (127 - zero_points)).amax(0, keepdim=True)
        low = (scales * (-128 - zero_points)).amin(0, keepdim=True)
        scale = (high - low) / 255
        return scale.where(scale > 0, torch.nan), (-128 - low / scale).trunc_()


def _joined(values: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([value.flatten() for value in values]).float()


@dataclass(frozen=True)
class Fp8Weight:
    """A weight for the fp8 matrix units, as engines run FP8 weights with FP8 activations.

    It has the stored [out, in] values, and a float32 scale for all, for each row or for each block.
    A stack of experts has one more axis in front, and scales by row or by block.
    """

    values: Tensor
    scale: Tensor

    def can_stand_in(self, module: nn.Module) -> bool:
        return (
            kernel_for(self.values.device) == "triton"
            and type(module).forward is nn.Linear.forward
            and module.weight.dtype == torch.bfloat16
            and module.weight.shape == self.values.shape
            and not any(size % ALIGNMENT for size in self.values.shape)
        )

    def times(self, x: Tensor, x_scale: Tensor, bias: Tensor | None) -> Tensor:
        """`x` and its scale are as `Rounding.to_fp8` gives them."""
        rows = len(self.values)
        if self.scale.shape not in ((1, 1), (rows, 1)):
            from .product import multiply

            return multiply(x, self.values, torch.bfloat16, (x_scale, self.scale), bias)
        scale = self.scale.view(1, -1)
        if x_scale.numel() > 1 or scale.numel() > 1:  # torch takes both by row, or neither
            x_scale = x_scale.expand(len(x), 1).contiguous()
            scale = scale.expand(1, rows).contiguous()
        return torch._scaled_mm(x, self.values.T, x_scale, scale, bias, out_dtype=torch.bfloat16)
