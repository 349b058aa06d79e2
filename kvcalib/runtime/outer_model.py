"""The model around its decoder layers, run through its own `forward` with stubs for the layers.

That way embeddings, masks, positions, shared state, the final norm and any logit scaling all come
from the model's own code.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kvcalib.errors import UnsupportedError

from .mask import STATIC_ONLY


@dataclass(frozen=True)
class LayerCall:
    """What the model passes to one layer, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        out = layer(hidden, *self.args, **self.kwargs)
        return out if isinstance(out, Tensor) else out[0]  # type: ignore[no-any-return]


class _Entered(Exception):
    """Ends the model's forward once the last layer's arguments are known."""


class _NotChained(Exception):
    """Something other than the hidden states, unchanged, goes from one layer to the next."""


class OuterModel:
    def __init__(self, model: Any, layers: Sequence[nn.Module], device: torch.device) -> None:
        """Needs the outer weights installed."""
        self._model, self._layers = model, layers
        ids = torch.zeros(1, 2, dtype=torch.long, device=device)
        # Layers return a tensor or a tuple, and the wrong guess can fail in any way.
        failures: list[Exception] = []
        for self._returns_tuple in (False, True):
            try:
                self._check_chain(ids)
                return
            except Exception as error:
                failures.append(error)
        if not any(isinstance(error, _NotChained) for error in failures):
            raise failures[0]
        raise UnsupportedError(
            f"{type(model).__name__} does more between its decoder layers than pass the hidden "
            "states on, so it cannot be run a layer at a time.",
            STATIC_ONLY,
        )

    def enter(self, ids: Tensor, positions: Tensor | None = None) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input, and every layer's other arguments."""
        # Without an attention mask, transformers takes a jump in positions for a new document.
        placed = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        inputs: list[Tensor] = []
        calls: list[LayerCall] = []

        def record(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if index != len(calls):
                raise _NotChained
            inputs.append(hidden_states)
            calls.append(LayerCall(args, kwargs))
            if len(calls) == len(self._layers):
                raise _Entered
            return hidden_states

        with suppress(_Entered):
            self._forward(ids, record, **({} if positions is None else placed))
            raise _NotChained
        return inputs[0], calls

    def logits(self, hidden: Tensor) -> Tensor:
        """The last layer's output for some tokens, [..., 1, tokens, width], to [tokens, vocab]."""
        ids = torch.zeros(hidden.shape[-3:-1], dtype=torch.long, device=hidden.device)
        return self._forward(ids, lambda *_, **__: hidden).logits[0]  # type: ignore[no-any-return]

    def _check_chain(self, ids: Tensor) -> None:
        """Each layer returns noise, which must arrive intact, and whose effect must end there."""

        def arguments(seed: int) -> list[Tensor]:
            noise = torch.Generator().manual_seed(seed)
            outputs: list[Tensor] = []
            seen: list[Tensor] = []

            def probe(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                intact = not outputs or (
                    isinstance(hidden_states, Tensor) and hidden_states.equal(outputs[-1])
                )
                if index != len(outputs) or not intact:
                    raise _NotChained
                seen.extend(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
                if index + 1 == len(self._layers):
                    raise _Entered
                outputs.append(torch.rand(hidden_states.shape, generator=noise).to(hidden_states))
                return outputs[-1].clone()

            with suppress(_Entered):
                self._forward(ids, probe)
                raise _NotChained
            return seen

        for first, second in zip(arguments(0), arguments(1), strict=True):
            if not first.allclose(second, rtol=0, atol=0, equal_nan=True):
                raise _NotChained

    def _forward(self, ids: Tensor, stub: Callable[..., Tensor], **inputs: Any) -> Any:
        def forward(index: int, *args: Any, **kwargs: Any) -> Any:
            out = stub(index, *args, **kwargs)
            # A second output that reaches a later layer thus fails `_check_chain`.
            return (out, out) if self._returns_tuple else out

        for index, layer in enumerate(self._layers):
            layer.forward = partial(forward, index)
        try:
            return self._model(input_ids=ids, use_cache=False, return_dict=True, **inputs)
        finally:
            for layer in self._layers:
                del layer.forward
