"""One tensor of the unquantised model, and the stored tensors that it is decoded from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .product import Fp8Weight
from .rounding import Rounding

Stored = Mapping[str, Tensor]


@dataclass(frozen=True)
class Weight:
    """Each function gets all the stored tensors of this weight's decoder layer, on the device.

    `decode` gives the tensor, in the compute dtype if it was quantised. `input_rounding`, where
    the format quantises activations, gives the function that the layer's input passes through.
    `as_fp8` is given where the fp8 matrix units can take the stored weight and that input.
    A `spare` weight is left out if the model has no parameter for it.
    """

    parts: tuple[str, ...]
    decode: Callable[[Stored, torch.dtype], Tensor]
    input_rounding: Callable[[Stored], Rounding] | None = None
    spare: bool = False
    as_fp8: Callable[[Stored], Fp8Weight] | None = None


def unquantised(name: str, spare: bool = False) -> Weight:
    return Weight((name,), lambda stored, dtype: stored[name], spare=spare)
