"""One quantised weight: the tensors that its scheme calls for, checked by header, then decoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.checkpoint import shards
from kvcalib.errors import CHECK_SHARDS, MATCH_CONFIG, CheckpointError

from .decode import dequantise, power_of_two, unpack_fp4, unpack_integers
from .rounding import Fp8Weight
from .scheme import BLOCK, PER_CHANNEL, PER_TENSOR, WeightScheme, unsupported

Stored = Mapping[str, Tensor]
Shape = tuple[int, ...]
Allowed = tuple[tuple[str, ...], list[Shape]]

FLOATS = ("F32", "BF16", "F16", "F64")
TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]
# Each element type's dtype on disk, and the count of values in one stored item.
_STORAGE = {
    "fp8": ("F8_E4M3", 1),
    "int8": ("I8", 1),
    "nvfp4": ("U8", 2),
    "mxfp4": ("U8", 2),
    "mxfp8": ("F8_E4M3", 1),
    "int4-packed": ("I32", 8),
    "int8-packed": ("I32", 4),
}
_SCALE_DTYPES = {"nvfp4": ("F8_E4M3",), "mxfp4": ("U8",), "mxfp8": ("U8",)}


def as_tensor(header: shards.TensorInfo, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=TORCH_DTYPES[header.dtype]).view(header.shape)


@dataclass(frozen=True)
class Matrix:
    """A Linear's [out, in] weight, or a stack of experts, which is [experts, in, out].

    A stack with square tiles decodes alike if it is [experts, out, in].
    """

    header: shards.TensorInfo
    scheme: WeightScheme

    @property
    def stacked(self) -> bool:
        return not self.header.name.endswith((".weight", ".weight_packed"))

    @property
    def name(self) -> str:
        """The weight's name in the unquantised model."""
        return self.header.name.removesuffix("_packed")

    def companion_name(self, role: str) -> str:
        """The name of a tensor stored with this weight; `role` is such as `weight_scale`."""
        return f"{self.name}_{role}" if self.stacked else f"{self.name.rpartition('.')[0]}.{role}"

    def parts(self, headers: Mapping[str, shards.TensorInfo]) -> tuple[str, ...]:
        """The names of its stored tensors. Raises if one is missing or does not fit the scheme."""
        dtype, _ = _STORAGE[self.scheme.element]
        if self.header.dtype != dtype or not self._has_its_axes:
            raise _mismatch(self.header, f"{self.scheme.element} weights, stored as {dtype}")
        if self.stacked and self.scheme.element == "fp8" and len(set(self.scheme.tile)) > 1:
            raise unsupported(f"stacked experts with FP8 scales by channel or group: {self.name}")
        names = [self.header.name]
        for role, (dtypes, shapes) in self._companions().items():
            if (header := headers.get(self.companion_name(role))) is None:
                raise CheckpointError(
                    f"{self.header.name} is quantised, but {self.companion_name(role)} is missing.",
                    CHECK_SHARDS,
                )
            if header.dtype not in dtypes or header.shape not in shapes:
                raise _mismatch(header, f"{dtypes[0]} {list(shapes[0])}")
            names.append(header.name)
        unused = map(self.companion_name, self.scheme.unused_tensors)
        return (*names, *(name for name in unused if name in headers and name not in names))

    def decode(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        """Every stored value is exact in 16 bits, so the product is rounded only once."""
        scheme = self.scheme

        def read(role: str) -> Tensor:
            return stored[self.companion_name(role)]

        values, scale = stored[self.header.name], read(scheme.scale)
        scale = power_of_two(scale) if scale.dtype == torch.uint8 else scale.float()
        if self.stacked:
            values, scale = values.mT, scale.mT if scale.ndim == 3 else scale
        if scale.ndim != 3:
            scale = scale.reshape(self._grid)
        if scheme.global_scale:
            factor = read(scheme.global_scale).float().reshape(())
            scale = scale / factor if scheme.global_divides else scale * factor
        if self._bits:
            values = unpack_integers(values, self._bits, self.shape, 1)
        elif values.dtype == torch.uint8:
            values = unpack_fp4(values, dtype)
        zero_point = None
        if not scheme.symmetric:
            zero_point = unpack_integers(read("weight_zero_point"), self._bits, self._grid, 0)
        groups = read("weight_g_idx") if scheme.reordered else None
        matrix = dequantise(values, dtype, scheme.tile, scale, zero_point, groups)
        return (matrix.mT if self.stacked else matrix).contiguous()

    @property
    def suits_fp8_units(self) -> bool:
        """Its scales and its input's must be alike along the sum: whole, or by the same blocks."""
        scheme, inputs = self.scheme, self.scheme.inputs
        if inputs is None or self.stacked or not scheme.element == inputs.element == "fp8":
            return False
        if scheme.tile == (BLOCK, BLOCK):
            return inputs.group == BLOCK and self.shape[1] % BLOCK == 0
        return scheme.tile in (PER_TENSOR, PER_CHANNEL) and not inputs.group

    def as_fp8(self, stored: Stored) -> Fp8Weight:
        scale = stored[self.companion_name(self.scheme.scale)].float().reshape(self._grid)
        return Fp8Weight(stored[self.header.name], scale)

    @property
    def _has_its_axes(self) -> bool:
        return len(self.header.shape) == 2 + self.stacked

    @property
    def _bits(self) -> int:
        """The width of each integer in a packed word; 0 for the other element types."""
        dtype, count = _STORAGE[self.scheme.element]
        return 32 // count if dtype == "I32" else 0

    @cached_property
    def shape(self) -> tuple[int, int]:
        """[out, in], once decoded."""
        rows, columns = self.header.shape[:0:-1] if self.stacked else self.header.shape
        return rows, columns * _STORAGE[self.scheme.element][1]

    @cached_property
    def _grid(self) -> tuple[int, int]:
        """The number of tiles along each axis, which is the shape of the scales."""
        (rows, columns), (height, width) = self.shape, self.scheme.tile
        return -(-rows // height) if height else 1, -(-columns // width) if width else 1

    def _companions(self) -> dict[str, Allowed]:
        """By role: the dtypes and the shapes that are allowed, the usual one first."""
        scheme, (tile_rows, tile_columns) = self.scheme, self._grid
        shapes: list[Shape] = [(tile_rows, tile_columns), (tile_rows, 1, tile_columns, 1)]
        experts = self.header.shape[:1] if self.stacked else ()
        if self.stacked:
            scalars = _SCALAR_SHAPES if scheme.tile == PER_TENSOR else []
            shapes = [*scalars, (*experts, tile_columns, tile_rows)]
        elif scheme.tile == PER_TENSOR:
            shapes = _SCALAR_SHAPES
        elif scheme.tile == PER_CHANNEL:
            shapes = [(tile_rows, 1), (tile_rows,)]
        dtypes = _SCALE_DTYPES.get(scheme.element, FLOATS)
        expected: dict[str, Allowed] = {scheme.scale: (dtypes, shapes)}
        if scheme.global_scale:
            expected[scheme.global_scale] = FLOATS, _SCALAR_SHAPES
        if self._bits:
            expected["weight_shape"] = ("I64", "I32"), [(2,)]
        if not scheme.symmetric:
            expected["weight_zero_point"] = (
                ("I32",),
                [(-(-tile_rows * self._bits // 32), tile_columns)],
            )
        if scheme.reordered:
            expected["weight_g_idx"] = ("I32", "I64"), [self.shape[1:]]
        if scheme.inputs and scheme.inputs.static:
            expected[scheme.input_scale] = FLOATS, [*_SCALAR_SHAPES, experts]
            if not scheme.inputs.symmetric:
                expected["input_zero_point"] = ("I8", "I32"), _SCALAR_SHAPES
        return expected


def _mismatch(header: shards.TensorInfo, expected: str) -> CheckpointError:
    found = f"{header.dtype} {list(header.shape)}"
    return CheckpointError(
        f"{header.name} is {found}, but the config calls for {expected}.", MATCH_CONFIG
    )
