"""From stored values to an [..., out, in] matrix, in place where possible and with no host sync."""

from collections.abc import Callable

import torch
from torch import Tensor

from .scheme import Tile

# An e2m1 number's bits, moved into an e4m3 byte, read as this fraction of its value.
_FP4_AS_FP8 = 2.0**-6


def dequantise(
    values: Tensor,
    dtype: torch.dtype,
    tile: Tile,
    scale: Tensor,
    zero_point: Tensor | None,
    groups: Tensor | None,
) -> Tensor:
    """(values - zero_point) * scale. `groups` gives each column's group, as GPTQ's g_idx does."""
    if groups is not None:  # sorted, the groups are tiles
        order = groups.argsort()
        matrix = dequantise(values[:, order], dtype, tile, scale, zero_point, None)
        return matrix[:, order.argsort()]
    matrix = values.to(dtype)
    if zero_point is not None:
        _apply_by_tile(Tensor.sub_, matrix, zero_point, tile)
    _apply_by_tile(Tensor.mul_, matrix, scale, tile)
    return matrix


def _apply_by_tile(
    operation: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, grid: Tensor, tile: Tile
) -> None:
    """Run an in-place operation between each tile and its entry of `grid`.

    The last tile of either axis may be short. A 16-bit matrix meets a float32 grid in float32.
    """
    rows, columns = matrix.shape[-2:]
    height, width = tile[0] or rows, tile[1] or columns
    if 1 < height < rows:
        grid = grid.repeat_interleave(height, dim=-2)[..., :rows, :]
    whole = columns // width
    tiles = matrix[..., : whole * width].unflatten(-1, (whole, width))
    operation(tiles, grid[..., :whole, None])
    if columns % width:
        operation(matrix[..., whole * width :], grid[..., whole:])


def unpack_fp4(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Two e2m1 numbers a byte, the low half first. A look-up table would need 8-byte indices."""
    low = ((packed & 0x08) << 4) | ((packed & 0x07) << 2)
    high = (packed & 0x80) | ((packed & 0x70) >> 2)
    pairs = torch.stack((low, high), dim=-1).flatten(-2)
    return pairs.view(torch.float8_e4m3fn).to(dtype).div_(_FP4_AS_FP8)


def power_of_two(exponents: Tensor) -> Tensor:
    """The MX formats' scales: bytes that hold a float32's exponent."""
    return exponents.view(torch.float8_e8m0fnu).float()


def unpack_integers(packed: Tensor, bits: int, shape: tuple[int, int], axis: int) -> Tensor:
    """int32 words of 4-bit or 8-bit numbers, packed along `axis`, as int8.

    A word holds its first number in its lowest bits, and each number is offset to be unsigned.
    """
    words = packed.movedim(axis, 1).contiguous().unsqueeze(-1)
    unsigned = words.view(torch.uint8)
    if bits == 4:
        unsigned = torch.stack((unsigned & 0x0F, unsigned >> 4), dim=-1)
    values = unsigned.sub(2 ** (bits - 1)).view(torch.int8).flatten(1)
    return values[:, : shape[axis]].movedim(1, axis)
