"""AWQ and GPTQ: integers packed in `qweight`, with `scales` and `qzeros` for each group of inputs.

Both store a matrix as [in, out]. AWQ packs the outputs into words, and GPTQ the inputs.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quantization_config

from .decode import dequantise, unpack_integers
from .matrix import FLOATS, Allowed, Matrix, Stored
from .scheme import SchemeLookup, WeightScheme, compiled, setting, sizes, unsupported

# Where each of eight neighbouring outputs stands in one of AWQ's words.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def awq_schemes(checkpoint: Checkpoint) -> SchemeLookup:
    """Without a list of exceptions, vLLM goes by the tensors."""
    block = quantization_config(checkpoint.config) or {}
    bits, version = block.get("bits", block.get("w_bit")), str(block.get("version", "gemm"))
    if bits != 4 or version.lower() != "gemm" or not block.get("zero_point", True):
        raise unsupported("AWQ weights other than 4-bit `gemm` ones with zero points")
    tile = 1, _group_size(block.get("group_size", block.get("q_group_size")))
    scheme = WeightScheme("int4-packed", tile, scale="scales", symmetric=False, layout="awq")
    if plain := [str(part) for part in setting(block, "modules_to_not_convert", list)]:
        return lambda module: None if any(part in module for part in plain) else scheme
    return lambda module: scheme if f"{module}.qweight" in checkpoint.weights else None


def gptq_schemes(checkpoint: Checkpoint) -> SchemeLookup:
    """The first rule of `dynamic` that matches a module changes its settings, or leaves it out."""
    block = quantization_config(checkpoint.config) or {}
    dynamic = setting(block, "dynamic", dict)
    rules = [(compiled(key.removeprefix("-:").removeprefix("+:")), key) for key in dynamic]

    def scheme(module: str) -> WeightScheme | None:
        rule = next((key for pattern, key in rules if pattern.match(module)), "")
        if rule.startswith("-:") or f"{module}.qweight" not in checkpoint.weights:
            return None
        return _gptq_scheme(block | setting(dynamic, rule, dict))

    return scheme


def _gptq_scheme(settings: Json) -> WeightScheme:
    bits, form = settings.get("bits"), settings.get("checkpoint_format") or "gptq"
    if bits not in (4, 8) or form not in ("gptq", "gptq_v2"):
        raise unsupported(f"{bits!r:.20}-bit GPTQ weights in the format {form!r:.40}")
    width = _group_size(settings.get("group_size"))
    return WeightScheme(
        "int4-packed" if bits == 4 else "int8-packed",
        (1, width),
        scale="scales",
        symmetric=bool(settings.get("sym", True)),
        reordered=bool(width and settings.get("desc_act")),
        unused_tensors=("qzeros", "g_idx"),
        layout="gptq" if form == "gptq" else "gptq_v2",
    )


def _group_size(value: object) -> int | None:
    return None if value == -1 else sizes("group_size", [value], 1)[0]


@dataclass(frozen=True)
class QWeight(Matrix):
    @property
    def stacked(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return self.header.name.removesuffix("qweight") + "weight"

    def decode(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        scheme, words = self.scheme, stored[self.header.name]
        if scheme.layout == "awq":
            values = self._by_output(words)
        else:
            values = unpack_integers(words.T, self._bits, self.shape, 1)
        scale = stored[self.companion_name("scales")].T.float()
        zero_point = None if scheme.symmetric else self._zero_points(stored)
        groups = stored[self.companion_name("g_idx")] if scheme.reordered else None
        return dequantise(values, dtype, scheme.tile, scale, zero_point, groups).contiguous()

    def _zero_points(self, stored: Stored) -> Tensor:
        """GPTQ's first format stores each less one, which wraps around."""
        zeros, half = self._by_output(stored[self.companion_name("qzeros")]), 2 ** (self._bits - 1)
        if self.scheme.layout == "gptq":
            zeros = zeros.int().add(half + 1).remainder(2 * half).sub(half)
        return zeros

    def _by_output(self, words: Tensor) -> Tensor:
        """[rows, out / count] words to [out, rows] numbers."""
        values = unpack_integers(words, self._bits, (len(words), self.shape[0]), 1)
        if self.scheme.layout == "awq":
            values = values.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
        return values.T

    @cached_property
    def shape(self) -> tuple[int, int]:
        (inputs, outputs), count = self.header.shape, 32 // self._bits
        return (
            (outputs * count, inputs) if self.scheme.layout == "awq" else (outputs, inputs * count)
        )

    def _companions(self) -> dict[str, Allowed]:
        (outputs, groups), scheme = self._grid, self.scheme
        expected: dict[str, Allowed] = {"scales": (FLOATS, [(groups, outputs)])}
        if not scheme.symmetric:
            expected["qzeros"] = ("I32",), [(groups, outputs * self._bits // 32)]
        if scheme.reordered:
            expected["g_idx"] = ("I32", "I64"), [self.shape[1:]]
        return expected
