"""What one token costs in a decoder layer, which sizes the batches and gives the time to expect."""

from dataclasses import dataclass
from typing import Any

from torch import nn

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class TokenCost:
    """The `weights` that multiply a token, and the routed `experts` that each get a copy of it."""

    weights: int
    experts: int

    @staticmethod
    def of(layer: nn.Module, config: Any) -> "TokenCost":
        """Experts whose routing is not known all count."""
        named = (getattr(config, name, None) for name in _EXPERTS_PER_TOKEN)
        chosen = next((count for count in named if isinstance(count, int)), 0)
        weights, experts = count_weights(layer), 0
        for path, module in layer.named_modules():
            if path.rpartition(".")[2] == "experts" and 0 < chosen <= (total := _number_of(module)):
                weights -= count_weights(module) * (total - chosen) // total
                experts = chosen
        return TokenCost(weights, experts)

    def activations(self, hidden_size: int) -> int:
        """A generous guess: twice the widths projected to, and twice what experts take and give."""
        return 2 * (self.weights // hidden_size + 2 * self.experts * hidden_size)


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _number_of(experts: nn.Module) -> int:
    """They are a list of modules, or stacked in [experts, rows, columns] weights."""
    if isinstance(experts, nn.ModuleList):
        return len(experts)
    return next((len(weight) for weight in experts.parameters() if weight.ndim == 3), 0)
