"""How each weight format stores a tensor, and how it rounds the activations that meet it."""

from ...checkpoint.contents import Checkpoint
from ...checkpoint.formats import quant_method
from ...errors import UnsupportedError
from .weight import Weight, plain

__all__ = ["Weight", "plan_weights"]


def plan_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Group the stored tensors under the names that the unquantised model would give them.

    Every tensor of `checkpoint.weights` is a part of exactly one Weight.
    """
    for tensor in checkpoint.weights.values():
        if tensor.dtype.startswith("F8") or tensor.name.endswith(("weight_scale", "qweight")):
            raise UnsupportedError(
                f"kvcalib cannot read {quant_method(checkpoint)} weights such as {tensor.name}.",
                "Calibrate the unquantised model, then move its scales with `kvcalib apply`.",
            )
    return {name: plain(name) for name in checkpoint.weights}
