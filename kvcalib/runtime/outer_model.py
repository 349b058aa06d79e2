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
from .meta_model import output_head

# A layer's outputs: its hidden states, then whatever else it hands on, such as an indexer's choice.
Outputs = tuple[Any, ...]
_MOST_OUTPUTS = 3
_LAST_SEED = 2


@dataclass(frozen=True)
class _Handed:
    """Stands for an output of the layer before."""

    index: int


@dataclass(frozen=True)
class LayerCall:
    """What the model passes to one layer, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], before: Outputs) -> "LayerCall":
        handed = {id(output): _Handed(index) for index, output in enumerate(before) if index}
        return LayerCall(args, kwargs)._with(lambda x: handed.get(id(x), x))

    def __call__(self, layer: nn.Module, before: Outputs) -> Outputs:
        call = self._with(lambda x: before[x.index] if isinstance(x, _Handed) else x)
        out = layer(before[0], *call.args, **call.kwargs)
        return (out,) if isinstance(out, Tensor) else tuple(out)

    def _with(self, change: Callable[[Any], Any]) -> "LayerCall":
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return LayerCall(tuple(map(change, self.args)), kwargs)


class _Entered(Exception):
    """Ends the model's forward once what was asked of it is known."""


class _NotChained(Exception):
    """Something other than a layer's outputs, unchanged, goes from it to the next."""


class OuterModel:
    def __init__(self, model: Any, layers: Sequence[nn.Module], device: torch.device) -> None:
        """Needs the outer weights installed."""
        self._model, self._layers = model, layers
        ids = torch.zeros(1, 3, dtype=torch.long, device=device)
        self._count_outputs(ids[:, :2])
        two, three = (self.enter(ids[:, :n])[0].shape for n in (2, 3))
        self._tokens_axis = next(n for n, size in enumerate(two) if size != three[n])

    def _count_outputs(self, ids: Tensor) -> None:
        """Layers return a tensor or a tuple, and the wrong guess can fail in any way."""
        failures: list[Exception] = []
        for self._outputs in range(1, _MOST_OUTPUTS + 1):
            try:
                self._check_chain(ids)
                return
            except Exception as error:
                failures.append(error)
        if not any(isinstance(error, _NotChained) for error in failures):
            raise failures[0]
        raise UnsupportedError(
            f"{type(self._model).__name__} does more between its decoder layers than pass their "
            "outputs on, each once and in order, so it cannot be run a layer at a time.",
            STATIC_ONLY,
        )

    def enter(self, ids: Tensor, positions: Tensor | None = None) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input, and every layer's other arguments."""
        # Without an attention mask, transformers takes a jump in positions for a new document.
        placed = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        inputs: list[Tensor] = []
        calls: list[LayerCall] = []

        def record(index: int, hidden_states: Tensor, call: LayerCall) -> Tensor:
            if index != len(calls):
                raise _NotChained
            inputs.append(hidden_states)
            calls.append(call)
            if len(calls) == len(self._layers):
                raise _Entered
            return hidden_states

        with suppress(_Entered):
            self._forward(ids, record, **({} if positions is None else placed))
            raise _NotChained
        return inputs[0], calls

    def by_token(self, hidden: Tensor) -> Tensor:
        """A view as [rows, tokens, ...]. Some models carry several hidden states side by side."""
        return hidden.movedim((self._tokens_axis - 1, self._tokens_axis), (0, 1))

    def logits(self, states: Tensor) -> Tensor:
        """The last layer's output for some tokens, [tokens, ...], to [tokens, vocab]."""
        hidden = states[None].movedim((0, 1), (self._tokens_axis - 1, self._tokens_axis))
        ids = torch.zeros(1, len(states), dtype=torch.long, device=hidden.device)
        return self._forward(ids, lambda *_: hidden).logits[0]  # type: ignore[no-any-return]

    def _check_chain(self, ids: Tensor) -> None:
        """A layer's output must reach the next layer alone, and the head only the last one's."""
        arguments, ending = self._probe(ids, seed=0)
        other_arguments, _ = self._probe(ids, seed=1)
        _, other_ending = self._probe(ids + 1, seed=1)
        for one, other in zip([*arguments, ending], [*other_arguments, other_ending], strict=True):
            if not one.allclose(other, rtol=0, atol=0, equal_nan=True):
                raise _NotChained

    def _probe(self, ids: Tensor, seed: int) -> tuple[list[Tensor], Tensor]:
        """The layers' other arguments and the head's input, when each layer returns noise.

        Each layer must be called once, in order, and the noise must arrive intact. The last
        layer's is the same under every seed.
        """
        noise = torch.Generator().manual_seed(seed)
        outputs: list[Tensor] = []
        seen: list[Tensor] = []

        def layer(index: int, hidden_states: Tensor, call: LayerCall) -> Tensor:
            intact = not outputs or (
                isinstance(hidden_states, Tensor) and hidden_states.equal(outputs[-1])
            )
            if index != len(outputs) or not intact:
                raise _NotChained
            seen.extend(x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, Tensor))
            if index + 1 == len(self._layers):
                noise.manual_seed(_LAST_SEED)
            outputs.append(torch.rand(hidden_states.shape, generator=noise).to(hidden_states))
            return outputs[-1].clone()

        def head(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0])
            raise _Entered  # its weights may not be installed

        with output_head(self._model).register_forward_pre_hook(head), suppress(_Entered):
            seen.append(self._forward(ids, layer).logits)
        if len(outputs) < len(self._layers):
            raise _NotChained
        return seen[:-1], seen[-1]

    def _forward(self, ids: Tensor, stub: Callable[..., Tensor], **inputs: Any) -> Any:
        before: Outputs = ()

        def forward(index: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal before
            out = stub(index, hidden_states, LayerCall.of(args, kwargs, before))
            # Whatever is computed from a further output thus fails `_check_chain`.
            before = (out, *(out.view_as(out) for _ in range(1, self._outputs)))
            return out if self._outputs == 1 else before

        for index, layer in enumerate(self._layers):
            layer.forward = partial(forward, index)
        try:
            return self._model(input_ids=ids, use_cache=False, return_dict=True, **inputs)
        finally:
            for layer in self._layers:
                del layer.forward
