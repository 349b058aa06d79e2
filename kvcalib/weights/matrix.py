"""One quantised weight: the tensors that its scheme calls for, checked by header, then decoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.checkpoint import shards
from kvcalib.errors import CHECK_SHARDS, MATCH_CONFIG, CheckpointError

from .decode import apply_by_tile, int4_unpacker, unpack_fp4, unpack_integers
from .scheme import PER_CHANNEL, PER_TENSOR, WeightScheme, unsupported
from .weight import Stored

Shape = tuple[int, ...]
Allowed = tuple[tuple[str, ...], list[Shape]]

FLOATS = ("F32", "BF16", "F16", "F64")
_ONE: list[Shape] = [(), (1,), (1, 1)]
# Each element type's dtype on disk, and the count of values in one stored item.
_STORAGE = {
    "fp8": ("F8_E4M3", 1),
    "int8": ("I8", 1),
    "nvfp4": ("U8", 2),
    "int4-packed": ("I32", 8),
    "int8-packed": ("I32", 4),
}


@dataclass(frozen=True)
class Matrix:
    """A Linear's [out, in] weight, or Llama 4's stack of experts, which is [experts, in, out]."""

    header: shards.TensorInfo
    scheme: WeightScheme

    @property
    def stacked(self) -> bool:
        return not self.header.name.endswith((".weight", ".weight_packed"))

    @property
    def name(self) -> str:
        """As the unquantised model has it."""
        return self.header.name.removesuffix("_packed")

    def beside(self, role: str) -> str:
        return f"{self.name}_{role}" if self.stacked else f"{self.name.rpartition('.')[0]}.{role}"

    def parts(self, headers: Mapping[str, shards.TensorInfo]) -> tuple[str, ...]:
        """The names of its stored tensors. Raises unless each is there, as the scheme has it."""
        dtype, _ = _STORAGE[self.scheme.element]
        if self.header.dtype != dtype or len(self.header.shape) != 2 + self.stacked:
            raise _misfit(self.header, f"{self.scheme.element} weights, stored as {dtype}")
        if self.stacked and self.scheme.element != "nvfp4" and self.scheme.tile != PER_TENSOR:
            raise unsupported(f"stacked experts with FP8 scales by channel or block: {self.name}")
        if self.scheme.element == "int4-packed":
            int4_unpacker()
        names = [self.header.name]
        for role, (dtypes, shapes) in self._companions().items():
            if (header := headers.get(self.beside(role))) is None:
                raise CheckpointError(
                    f"{self.header.name} is quantised, but {self.beside(role)} is missing.",
                    CHECK_SHARDS,
                )
            if header.dtype not in dtypes or header.shape not in shapes:
                raise _misfit(header, f"{dtypes[0]} {list(shapes[0])}")
            names.append(header.name)
        return (*names, *(name for name in map(self.beside, self.scheme.idle) if name in headers))

    def decode(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        """Every stored value is exact in 16 bits, so the product is rounded only once."""
        scheme = self.scheme

        def read(role: str) -> Tensor:
            return stored[self.beside(role)]

        values, scale = stored[self.header.name], read(scheme.scale).float()
        if self.stacked:
            values, scale = values.mT, scale.mT if scale.ndim == 3 else scale
        if scale.ndim != 3:
            scale = scale.reshape(self._grid)
        if scheme.global_scale:
            factor = read(scheme.global_scale).float().reshape(())
            scale = scale / factor if scheme.global_divides else scale * factor
        if self._bits:
            values = unpack_integers(values, self._bits, self._shape, 1)
        if scheme.reordered:  # g_idx gives each column's group; sorted, the groups are tiles
            order = read("weight_g_idx").argsort()
            values = values[:, order]
        matrix = unpack_fp4(values, dtype) if scheme.element == "nvfp4" else values.to(dtype)
        if not scheme.symmetric:
            zero_point = unpack_integers(read("weight_zero_point"), self._bits, self._grid, 0)
            apply_by_tile(Tensor.sub_, matrix, zero_point, scheme.tile)
        apply_by_tile(Tensor.mul_, matrix, scale, scheme.tile)
        if scheme.reordered:
            matrix = matrix[:, order.argsort()]
        return (matrix.mT if self.stacked else matrix).contiguous()

    @property
    def _bits(self) -> int:
        """Of each integer in a packed word; 0 for the other element types."""
        dtype, count = _STORAGE[self.scheme.element]
        return 32 // count if dtype == "I32" else 0

    @cached_property
    def _shape(self) -> tuple[int, int]:
        rows, columns = self.header.shape[:0:-1] if self.stacked else self.header.shape
        return rows, columns * _STORAGE[self.scheme.element][1]

    @cached_property
    def _grid(self) -> tuple[int, int]:
        (rows, columns), (height, width) = self._shape, self.scheme.tile
        return -(-rows // height) if height else 1, -(-columns // width) if width else 1

    def _companions(self) -> dict[str, Allowed]:
        """By role: the dtypes and the shapes that are allowed, the usual one first."""
        scheme, (down, across) = self.scheme, self._grid
        shapes: list[Shape] = [(down, across), (down, 1, across, 1)]  # the latter is ModelOpt's
        if scheme.tile == PER_TENSOR:
            shapes = _ONE
        elif self.stacked:
            shapes = [(self.header.shape[0], across, down)]
        elif scheme.tile == PER_CHANNEL:
            shapes = [(down, 1), (down,)]
        dtypes = ("F8_E4M3",) if scheme.element == "nvfp4" else FLOATS
        due: dict[str, Allowed] = {scheme.scale: (dtypes, shapes)}
        if scheme.global_scale:
            due[scheme.global_scale] = FLOATS, _ONE
        if self._bits:
            due["weight_shape"] = ("I64", "I32"), [(2,)]
        if not scheme.symmetric:
            due["weight_zero_point"] = ("I32",), [(-(-down * self._bits // 32), across)]
        if scheme.reordered:
            due["weight_g_idx"] = ("I32", "I64"), [self._shape[1:]]
        if scheme.inputs and scheme.inputs.static:
            due["input_scale"] = FLOATS, _ONE
            if not scheme.inputs.symmetric:
                due["input_zero_point"] = ("I8", "I32"), _ONE
        return due


def _misfit(header: shards.TensorInfo, due: str) -> CheckpointError:
    return CheckpointError(
        f"{header.name} is {header.dtype} {list(header.shape)}, but the config calls for {due}.",
        MATCH_CONFIG,
    )
