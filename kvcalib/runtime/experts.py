"""Run only the experts that a token is routed to, as engines do.

transformers' Llama 4 sends every token through every expert, as zeros for those it does not choose.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

_RUNS_EVERY_EXPERT = ("transformers.models.llama4.modeling_llama4", "Llama4TextMoe")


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
