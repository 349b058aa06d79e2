"""Round a layer's activations as the engine will, since that shapes the K and V it caches."""

from collections.abc import Mapping
from contextlib import ExitStack

from torch import nn

from .encodings.weight import Rounding


def round_inputs(model: nn.Module, roundings: Mapping[str, Rounding], undo: ExitStack) -> None:
    """`roundings` is keyed by the name, in `model`, of the weight that the input meets."""
    for name, rounding in roundings.items():
        module = model.get_submodule(name.rpartition(".")[0])
        undo.enter_context(module.register_forward_pre_hook(lambda _, x, f=rounding: f(x[0])))
