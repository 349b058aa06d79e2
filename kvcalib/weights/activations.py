"""Round a layer's activations as the engine will, since that shapes the K and V it caches."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvcalib.errors import CALIBRATE_UNQUANTISED, UnsupportedError

from .rounding import Rounding

# torch functions whose first two arguments are the input and the weight.
_MATMULS = {"linear", "matmul", "mm", "bmm", "grouped_mm", "grouped_mm_fallback"}


def round_inputs(model: nn.Module, roundings: Mapping[str, Rounding], undo: ExitStack) -> None:
    """`roundings` is keyed by the name, in `model`, of the weight that multiplies the input."""
    siblings = defaultdict(list)
    stacks: dict[str, dict[str, Rounding]] = defaultdict(dict)
    for name, rounding in roundings.items():
        path, _, leaf = name.rpartition(".")
        parent = path.rpartition(".")[0]
        if leaf == "weight":
            siblings[parent, rounding.matrix, rounding.inputs].append((path, rounding))
        else:
            stacks[parent][name] = rounding
    for members in siblings.values():
        hook = _shared_hook(members[0][1], len(members))
        for path, _ in members:
            undo.enter_context(model.get_submodule(path).register_forward_pre_hook(hook))
    for path, by_name in stacks.items():
        block, mode = model.get_submodule(path), _ExpertInputs(model, by_name)
        undo.enter_context(block.register_forward_pre_hook(mode.start))
        undo.enter_context(block.register_forward_hook(mode.stop, always_call=True))


def _shared_hook(rounding: Rounding, users: int) -> Callable[[nn.Module, Any], Any]:
    """q, k and v (or gate and up) share one input: round it once, and free it after the last."""
    waiting: list[tuple[Tensor, Tensor]] = []

    def hook(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not waiting or waiting[-1][0] is not args[0]:
            waiting[:] = [(args[0], rounding(args[0]))] * users
        return waiting.pop()[1], *args[1:]

    return hook


class _ExpertInputs(TorchFunctionMode):
    """Stacked experts are bare parameters, with no module between the two products to hook.

    So while their block runs, intercept each matmul by an expert's weight and round its input.
    The router's input and the residual stay as they are.
    """

    def __init__(self, model: nn.Module, roundings: Mapping[str, Rounding]) -> None:
        super().__init__()
        self.roundings = roundings
        self.names = {_address(model.get_parameter(name)): name for name in roundings}
        self.not_rounded: set[str] = set()
        self.active = ExitStack()

    def start(self, block: nn.Module, args: Any) -> None:
        self.not_rounded = set(self.roundings)
        self.active.enter_context(self)

    def stop(self, block: nn.Module, args: Any, output: Any) -> None:
        self.active.close()
        failed = output is None
        if self.not_rounded and not failed:
            raise UnsupportedError(
                f"kvcalib cannot round the inputs of {min(self.not_rounded)} as the engine does.",
                CALIBRATE_UNQUANTISED,
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = getattr(func, "__name__", "").strip("_") in _MATMULS and len(args) > 1
        if is_matmul and (name := self.names.get(_address(args[1]))):
            self.not_rounded.discard(name)
            args = (self.roundings[name](args[0]), *args[1:])
        return func(*args, **kwargs or {})


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
