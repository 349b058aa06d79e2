"""From an edited [out, in] matrix back to the 8-bit values and scales that its scheme stores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvcalib.cache_format import E4M3

from .decode import power_of_two
from .scheme import PER_TENSOR, Tile, WeightScheme

_FLOAT_ELEMENTS = ("fp8", "mxfp8")
_LARGEST_INTEGER = 127


def can_encode(scheme: WeightScheme) -> bool:
    is_8_bit = scheme.element in (*_FLOAT_ELEMENTS, "int8", "int8-packed")
    return is_8_bit and scheme.layout == "weight" and scheme.symmetric and not scheme.reordered


def is_float(scheme: WeightScheme) -> bool:
    return scheme.element in _FLOAT_ELEMENTS


def nearest(scheme: WeightScheme, steps: Tensor) -> Tensor:
    """The closest values that the scheme has, in float32."""
    if is_float(scheme):
        return steps.clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn).float()
    return steps.round().clamp_(-_LARGEST_INTEGER - 1, _LARGEST_INTEGER)


def stored_values(scheme: WeightScheme, values: Tensor) -> Tensor:
    if is_float(scheme):
        return values.to(torch.float8_e4m3fn)
    if scheme.element == "int8":
        return values.to(torch.int8)
    return (values + _LARGEST_INTEGER + 1).to(torch.uint8).view(torch.int32)


def as_float(scale: Tensor) -> Tensor:
    return power_of_two(scale) if scale.dtype == torch.uint8 else scale.float()


def new_scale(
    scheme: WeightScheme, weight: Tensor, changed: Tensor, old: Tensor, fused: Sequence[Tensor]
) -> Tensor:
    """The stored scale that holds `weight`, with the dtype and shape of the `old` one.

    `changed` marks the edited rows, and `fused` has the old scales of Q, K and V.

    A float's scale moves by powers of two only, so that any value which was not edited keeps its
    digits. That includes V's, which vLLM rounds again to the largest of three per-tensor scales.
    """
    amax = _tile_maxima(weight.abs(), scheme.tile)
    scale = as_float(old).reshape(amax.shape)
    if not is_float(scheme):
        is_changed = _tile_maxima(changed[:, None].float(), scheme.tile) > 0
        wanted = torch.where(is_changed, amax / _LARGEST_INTEGER, scale)
    else:
        if scheme.tile == PER_TENSOR:
            scale = torch.stack([as_float(each).amax() for each in fused]).amax()
        # The slack is for a largest value that was decoded in 16 bits, and so rounded up.
        octaves = (amax / (1.01 * E4M3.largest * scale)).log2().ceil()
        wanted = scale * octaves.clamp(min=0 if scheme.tile == PER_TENSOR else -32).exp2()
    wanted = wanted.where(amax > 0, scale).nan_to_num(0)
    if old.dtype == torch.uint8:  # a float32's exponent
        return (wanted.view(torch.int32) >> 23).clamp(min=1).to(old.dtype).view(old.shape)
    limits = torch.finfo(old.dtype)
    return wanted.clamp(min=max(limits.tiny * limits.eps, 1e-30)).to(old.dtype).view(old.shape)


def by_element(scale: Tensor, tile: Tile, shape: Sequence[int]) -> Tensor:
    """A stored scale, repeated to the weight's `shape`."""
    (rows, columns), (height, width) = shape, _tile_size(tile, shape)
    grid = as_float(scale).reshape(-(-rows // height), -(-columns // width))
    return grid.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]


def _tile_maxima(x: Tensor, tile: Tile) -> Tensor:
    """The last tile of either axis may be short."""
    (rows, columns), (height, width) = x.shape, _tile_size(tile, x.shape)
    x = torch.nn.functional.pad(x, (0, -columns % width, 0, -rows % height))
    return x.view(-1, height, x.shape[1] // width, width).amax((1, 3))


def _tile_size(tile: Tile, shape: Sequence[int]) -> tuple[int, int]:
    return tile[0] or shape[0], tile[1] or shape[1]
