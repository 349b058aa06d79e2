"""Run a layer's experts as engines do: only those that a token is routed to, and FP8 ones in fp8.

transformers' Llama 4 sends every token through every expert, as zeros for those it does not choose.
Its other models copy each token for each of its experts, and pass over those copies many times.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kvcalib.attention import kernel_for
from kvcalib.checkpoint.names import DOWN, GATE_UP, UP
from kvcalib.weights.rounding import ALIGNMENT, Rounding

from .compute import Compute

if TYPE_CHECKING:
    from kvcalib.weights.product import Routes

_RUNS_EVERY_EXPERT = ("transformers.models.llama4.modeling_llama4", "Llama4TextMoe")
_TOKENS_AT_ONCE = 32768  # of a long row: each has an output from each of its experts


def grouped_stacks(experts: Any, compute: Compute) -> tuple[str, ...]:
    """The names of a module's two stacks of experts, if `group` can run it."""
    implementation = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    is_usual = hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False)
    has_kernel = kernel_for(compute.device) == "triton" and compute.dtype.itemsize == 2
    if not (implementation == "grouped_mm" and is_usual and has_kernel):
        return ()
    names = GATE_UP if experts.has_gate else UP, DOWN
    sizes = (size for name in names for size in getattr(experts, name).shape[1:])
    return () if any(size % ALIGNMENT for size in sizes) else names


@dataclass(frozen=True)
class Stack:
    """One of an expert's two products, for all experts. A `weight` in fp8 has `scales`."""

    weight: Tensor  # [experts, out, in]
    bias: Tensor | None
    rounding: Rounding | None
    scales: Tensor | None

    @staticmethod
    def of(experts: Any, name: str, rounding: Rounding | None, scales: Tensor | None) -> "Stack":
        weight = getattr(experts, name)
        if experts.is_transposed:  # the copy takes the parameter's place, to hold it only once
            weight.data = weight.mT.contiguous().mT
            weight = weight.mT
        bias = getattr(experts, f"{name}_bias").contiguous() if experts.has_bias else None
        return Stack(weight.contiguous(), bias, rounding, scales)

    def __call__(self, x: Tensor, routes: "Routes", gains: Tensor | None = None) -> Tensor:
        from kvcalib.weights.product import multiply

        dtype, scales = x.dtype, None
        if self.rounding and self.scales is not None:
            x, x_scales = self.rounding.to_fp8(x)
            scales = x_scales, self.scales
        else:
            x = (self.rounding(x) if self.rounding else x).to(self.weight.dtype)
        return multiply(x, self.weight, dtype, scales, self.bias, routes, gains)


def group(experts: Any, up: Stack, down: Stack, undo: ExitStack) -> None:
    """Run this module's experts in two products, which read and write each row in its place."""
    from kvcalib.weights.product import Routes

    activation = experts._apply_gate if experts.has_gate else experts.act_fn

    def some(x: Tensor, chosen: Tensor, gains: Tensor) -> Tensor:
        routes = Routes(chosen, len(up.weight))
        out = down(activation(up(x, routes)), routes, gains.contiguous())
        return out.view(*chosen.shape, -1).sum(1)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        pieces = (x.split(_TOKENS_AT_ONCE) for x in (hidden_states, top_k_index, top_k_weights))
        outputs = list(map(some, *pieces))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    experts.forward = forward
    undo.callback(delattr, experts, "forward")


@contextmanager
def routed_experts(layers: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in layers.modules():
            if (type(module).__module__, type(module).__name__) == _RUNS_EVERY_EXPERT:
                module.forward = partial(_llama4_block, module)
                undo.callback(delattr, module, "forward")
        yield


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The router's score weighs an expert's input, not its output."""
    x, experts = hidden_states.flatten(0, -2), block.experts
    scores, logits = block.router(x)
    out = block.shared_expert(x)
    chosen, tokens = scores.T.nonzero().unbind(1)
    counts = chosen.bincount(minlength=scores.shape[1]).tolist()
    inputs = x[tokens] * scores[tokens, chosen, None]
    for expert, (own, rows) in enumerate(
        zip(inputs.split(counts), tokens.split(counts), strict=True)
    ):
        if len(rows):
            gate, up = (own @ experts.gate_up_proj[expert]).chunk(2, -1)
            out.index_add_(0, rows, (up * experts.act_fn(gate)) @ experts.down_proj[expert])
    return out, logits
