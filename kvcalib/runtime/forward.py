"""A forward pass that holds one decoder layer at a time.

    with job.forward(batches, streams, stage="Verifying", logits=True) as forward:
        for layer in forward.layers():
            for step in layer.steps():
                for stream in streams:
                    step.advance(stream, attend)
        for logits in forward.logits():
            ...

A stream is one copy of the hidden states. Each takes an attention of its own, such as an fp8 one,
and all share one read of the weights.
"""

from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvcalib.progress import Forecast, Step

from .attention import Attention, real_tokens
from .batches import Batch
from .intercept import Attend, intercepted
from .offload import offload_budget
from .outer_model import LayerCall, OuterModel, Outputs
from .runner import Runner

_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class Logits:
    """Every stream's [tokens, vocab] logits for some real tokens, and each token's place."""

    streams: Mapping[Any, Tensor]
    rows: Tensor
    positions: Tensor


@dataclass
class _Stream:
    """`handed` are the last layer's further outputs. `attended` are the outputs of the attention
    modules that the stream has passed in this layer, if it has several."""

    hidden: Tensor
    calls: list[LayerCall]
    handed: Outputs = ()
    attended: tuple[Tensor, ...] = ()


class _Captured(Exception):
    """Ends a layer at its attention, when only Q, K and V are wanted."""


class ForwardPass:
    """Made by `Job.forward`. Everything that it loads is released when `cleanup` closes."""

    def __init__(
        self,
        runner: Runner,
        stage: str,
        progress: Forecast,
        with_logits: bool,
        cleanup: ExitStack,
        expands_latent: bool = False,
    ) -> None:
        self.runner, self._stage, self._progress = runner, stage, progress
        self._with_logits, self._cleanup = with_logits, cleanup
        # Without logits, the layers after the last cache are of no interest.
        self._per_layer = runner.checkpoint.decoder.modules_per_layer
        last = max(runner.weights.attention_paths) // self._per_layer
        self._depth = len(runner.layers) if with_logits else last + 1
        self._expands_latent = expands_latent
        self._streams: dict[Batch, dict[Hashable, _Stream]] = {}
        self._order: Sequence[int] = ()
        self._done = 0

    def embed(
        self,
        batches: Sequence[Batch],
        streams: Sequence[Hashable],
        tokens: int,
        ranks_on_node: int = 1,
    ) -> None:
        """Make the first layer's input. `tokens` is the most that a batch may hold."""
        runner, weights, device = self.runner, self.runner.weights, self.runner.compute.device
        layers, head = runner.multiply_adds([n for batch in batches for n in batch.lengths])
        self._pace = self._progress.begin(
            self._stage, layers[: self._depth], head * self._with_logits, runner.compute.on_gpu
        )
        self._order = self._pace.samples if self._progress.is_rehearsing else range(self._depth)
        if not self._order:
            return
        self._cleanup.enter_context(runner.running())
        self._cleanup.callback(weights.close_shards)
        self._reader = self._cleanup.enter_context(ThreadPoolExecutor(1))
        self._upcoming = self._reader.submit(weights.read, weights.layer(self._order[0]))
        outer = weights.outer(with_head=self._with_logits)
        self._cleanup.enter_context(weights.installed(outer, weights.read(outer)))
        budget = offload_budget(runner.compute, tokens, ranks_on_node)
        with runner.explained():
            self._outer = OuterModel(runner.model, runner.layers, device)
            for batch in batches:
                positions = None if batch.positions is None else batch.positions.to(device)
                self._streams[batch] = {}
                # One by one: a layer may leave state for later ones in its arguments.
                for stream in streams:
                    hidden, calls = self._outer.enter(batch.ids.to(device), positions)
                    self._streams[batch][stream] = _Stream(budget.keep(hidden), calls)
        if not self._with_logits:
            weights.release_embeddings()
        wait([self._upcoming])  # which may be a download, and is no part of a layer's time
        self._report()

    def layers(self) -> Iterator["Layer"]:
        """Each layer that has a KV cache, while it is loaded. The others run by themselves."""
        return self._cleanup.enter_context(closing(self._layers()))

    def run(self) -> None:
        """Move every stream through all layers, with the model's own attention."""
        for layer in self.layers():
            layer.run()

    def logits(self, most_tokens: int | None = None) -> Iterator[Logits]:
        """After the last layer, and in chunks: those of 131,072 tokens would take 67 GB."""
        runner, device = self.runner, self.runner.compute.device
        if self._progress.is_rehearsing:
            return
        for batch, streams in self._streams.items():
            rows, width = batch.ids.shape
            real = real_tokens(torch.arange(rows * width).view(rows, width), batch.lengths)
            for tokens in real.split(most_tokens or self.logits_at_once):
                chunks = {}
                for name, stream in streams.items():
                    hidden = self._outer.by_token(stream.hidden)[tokens // width, tokens % width]
                    with runner.explained():
                        chunks[name] = self._outer.logits(hidden.to(device))
                yield Logits(chunks, torch.tensor(batch.rows)[tokens // width], tokens % width)
            self._report(1)

    @property
    def logits_at_once(self) -> int:
        """In tokens. They pass through the model's own forward, so they must fit its context."""
        decoder = self.runner.checkpoint.decoder
        tokens = _LOGITS_AT_ONCE[self.runner.compute.device.type] // max(decoder.vocab_size, 1024)
        return min(tokens, decoder.context or tokens)

    def _layers(self) -> Generator["Layer", None, None]:
        weights = self.runner.weights
        for index in self._order:
            with (
                self._progress.timing(self._pace, index),
                weights.installed(weights.layer(index), self._upcoming.result()),
            ):
                own = range(index * self._per_layer, (index + 1) * self._per_layer)
                if cached := [n for n in own if n in weights.attention_paths]:
                    yield from (Layer(self, n, cached) for n in cached)
                else:
                    Layer(self, own[0], []).run()

    def _steps(self, layer: "Layer") -> Iterator["LayerStep"]:
        # The first batch has the longest row, which may leave no room for the next layer.
        first = next(iter(self._streams))
        has_room = self.runner.has_room_beside(first.ids.numel())
        if has_room:
            self._read_after(layer)
        for batch, streams in self._streams.items():
            yield LayerStep(layer, batch, streams)
            if batch is first and not has_room:
                self._read_after(layer)
            if layer.is_last:
                self._report(1)

    def _read_after(self, layer: "Layer") -> None:
        weights, place = self.runner.weights, self._order.index(layer.index // self._per_layer)
        if layer.is_last and (following := self._order[place + 1 :]):
            self._upcoming = self._reader.submit(weights.read, weights.layer(following[0]))

    def _report(self, done: int = 0) -> None:
        self._done += done
        total = (self._depth + self._with_logits) * len(self._streams)
        self._progress(Step(self._stage, self._done, total))


class Layer:
    """The decoder layer that is loaded, at one of the attention modules that it has `cached`."""

    def __init__(self, forward: ForwardPass, index: int, cached: Sequence[int]) -> None:
        self.index, self._forward, self._runner = index, forward, forward.runner
        self._cached, self._checked = cached, False
        self.is_last = index >= max(cached, default=index)

    @property
    def attention_module(self) -> Any:
        return self._runner.model.get_submodule(self._runner.weights.attention_paths[self.index])

    def steps(self) -> Iterator["LayerStep"]:
        """One for each batch. Go through them all, once."""
        return self._forward._steps(self)

    def at(self, batch: Batch) -> "LayerStep":
        """One batch's step, to look at before `steps` moves it on."""
        return LayerStep(self, batch, self._forward._streams[batch])

    def run(self) -> None:
        """Move every stream through this layer, with the model's own attention."""
        for step in self.steps():
            for stream in step.streams:
                step.advance(stream)

    def _call(self, batch: Batch, stream: _Stream, attend: Attend) -> Outputs:
        """The first call also holds our attention against the model's own."""
        runner, unchecked, self._checked = self._runner, not self._checked, True
        device, place = runner.compute.device, self.index // self._forward._per_layer
        earlier = iter(stream.attended)

        def any_module(attention: Attention) -> Tensor:
            if attention.layer < self.index:
                return next(earlier).to(device)
            if self._forward._expands_latent:
                attention = replace(attention, latent=None)
            return attend(attention) if attention.layer == self.index else attention.unquantised()

        with ExitStack() as stack:
            for index in self._cached:
                module = runner.model.get_submodule(runner.weights.attention_paths[index])
                check = unchecked and index == self.index
                stack.enter_context(intercepted(module, index, batch.lengths, any_module, check))
            before = (stream.hidden.to(device), *stream.handed)
            return stream.calls[place](runner.layers[place], before)


@dataclass(frozen=True)
class LayerStep:
    """One batch, at the input of the loaded layer. `stream` may be left out if there is one."""

    layer: Layer
    batch: Batch
    streams: Mapping[Hashable, _Stream]

    def advance(self, stream: Hashable = None, attend: Attend | None = None) -> None:
        """Move a stream through the layer, by default with the model's own attention."""
        state, attend = self.streams[stream], attend or Attention.unquantised
        with self.layer._runner.explained():
            if not self.layer.is_last:
                state.attended += (attend(self.attention(stream)).to(state.hidden.device),)
                return
            out, *handed = self.layer._call(self.batch, state, attend)
        state.hidden = out if out.is_cuda and state.hidden.is_cuda else state.hidden.copy_(out)
        state.handed, state.attended = tuple(handed), ()

    def output(self, stream: Hashable = None, attend: Attend | None = None) -> Tensor:
        """The layer's hidden states, [rows, tokens, width]. The stream stays where it is."""
        with self.layer._runner.explained():
            attend = attend or Attention.unquantised
            out, *_ = self.layer._call(self.batch, self.streams[stream], attend)
        return self.layer._forward._outer.by_token(out).flatten(2)

    def with_one_hidden_state(self) -> "LayerStep":
        """A copy with the last token's state at every position, so that only positions differ."""
        streams = {
            name: replace(own, hidden=own.hidden.clone()) for name, own in self.streams.items()
        }
        for own in streams.values():
            states = self.layer._forward._outer.by_token(own.hidden)
            states[:, :-1] = states[:, -1:].clone()
        return LayerStep(self.layer, self.batch, streams)

    def attention(self, stream: Hashable = None) -> Attention:
        """The layer's Q, K and V, without the work that follows them."""
        seen: list[Attention] = []

        def capture(attention: Attention) -> Tensor:
            seen.append(attention)
            raise _Captured

        with self.layer._runner.explained(), suppress(_Captured):
            self.layer._call(self.batch, self.streams[stream], capture)
        return seen[0]
