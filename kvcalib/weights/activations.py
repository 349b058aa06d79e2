"""Round a layer's activations as the engine will, since that shapes the K and V it caches."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvcalib.errors import UnreadableWeights

from .rounding import Fp8Weight, Rounding

T = TypeVar("T")

# torch functions whose first two arguments are the input and the weight.
_MATMULS = {"linear", "matmul", "mm", "bmm", "grouped_mm", "grouped_mm_fallback"}


def round_inputs(
    model: nn.Module,
    roundings: Mapping[str, Rounding],
    in_fp8: Mapping[str, Fp8Weight],
    undo: ExitStack,
) -> None:
    """Both are keyed by the name, in `model`, of the weight that multiplies the input."""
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
        linears = {model.get_submodule(path): in_fp8.get(f"{path}.weight") for path, _ in members}
        _round_for(linears, members[0][1], undo)
    for path, by_name in stacks.items():
        block, mode = model.get_submodule(path), _ExpertInputs(model, by_name)
        undo.enter_context(block.register_forward_pre_hook(mode.start))
        undo.enter_context(block.register_forward_hook(mode.stop, always_call=True))


def _round_for(
    linears: Mapping[nn.Module, Fp8Weight | None], rounding: Rounding, undo: ExitStack
) -> None:
    """For Linears that read one input, such as q, k and v, or gate and up."""
    if all(weight and weight.can_stand_in(module) for module, weight in linears.items()):
        to_fp8 = _shared(rounding.to_fp8, len(linears))
        for module, weight in linears.items():
            decoded_at = _address(module.get_parameter("weight"))
            module.forward = partial(_fp8_linear, to_fp8, weight, module, decoded_at)
            undo.callback(delattr, module, "forward")
    else:
        rounded = _shared(rounding, len(linears))
        for module in linears:
            hook = module.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
            undo.enter_context(hook)


def _fp8_linear(to_fp8: Any, weight: Any, module: Any, decoded_at: int, x: Tensor) -> Any:
    values, scales = to_fp8(x)
    if _address(module.weight) != decoded_at:  # an edit is folded in
        groups = values.to(x.dtype).unflatten(1, (scales.shape[1], -1))
        rounded = groups.mul_(scales[..., None]).view(x.shape)
        return nn.functional.linear(rounded, module.weight, module.bias)
    return weight.times(values, scales, module.bias).unflatten(0, x.shape[:-1])


def _shared(rounding: Callable[[Tensor], T], users: int) -> Callable[[Tensor], T]:
    """Round an input once for all its users, and free it after the last."""
    waiting: list[tuple[Tensor, T]] = []

    def rounded(x: Tensor) -> T:
        if not waiting or waiting[-1][0] is not x:
            waiting[:] = [(x, rounding(x))] * users
        return waiting.pop()[1]

    return rounded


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
            raise UnreadableWeights(
                f"kvcalib cannot round the inputs of {min(self.not_rounded)} as the engine does."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = getattr(func, "__name__", "").strip("_") in _MATMULS and len(args) > 1
        if is_matmul and (name := self.names.get(_address(args[1]))):
            self.not_rounded.discard(name)
            args = (self.roundings[name](args[0]), *args[1:])
        return func(*args, **kwargs or {})


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
