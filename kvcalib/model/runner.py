"""Carry streams of hidden states through a model, loading each decoder layer once."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..checkpoint.contents import Checkpoint
from ..data.rows import Row
from ..errors import DeviceError, KvcalibError, UnsupportedError
from ..progress import Progress, Step
from .attention import real_tokens
from .batches import Batch, make_batches
from .compute import Compute, is_out_of_memory
from .hook import Attend, intercepted
from .shell import LayerCall, Shell
from .skeleton import build_skeleton, quiet_transformers, rebuild_buffers
from .spill import make_shelf
from .weights import Weights

Stream = TypeVar("Stream", bound=Hashable)

_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}


class LayerDone(Exception):
    """Raised by an `Attend` that has seen all it needs of the last layer."""


@dataclass(frozen=True)
class Logits(Generic[Stream]):
    """Every stream's [tokens, vocab] logits for some real tokens, and each token's place."""

    streams: Mapping[Stream, Tensor]
    rows: Tensor
    positions: Tensor


@dataclass(frozen=True)
class _Carried:
    hidden: Tensor
    calls: list[LayerCall]


class Runner:
    def __init__(self, checkpoint: Checkpoint, compute: Compute, trust_remote_code: bool) -> None:
        """Builds the model and matches its weights by name, but reads none."""
        self.checkpoint, self.compute = checkpoint, compute
        with quiet_transformers():
            self.model = build_skeleton(checkpoint, compute, trust_remote_code)
            self.weights = Weights(checkpoint, self.model, compute)
            decoder = self.model.get_submodule(self.weights.decoder_path)
            rebuild_buffers(self.model, decoder, compute.device)
        self.layers = self.model.get_submodule(self.weights.layers_path)[
            : checkpoint.decoder.num_layers
        ]

    def run(
        self,
        rows: Sequence[Row],
        streams: Mapping[Stream, Attend],
        *,
        batch_tokens: int,
        stage: str,
        progress: Progress,
        after_layer: Callable[[int], None] | None = None,
        on_logits: Callable[[Logits[Stream]], None] | None = None,
    ) -> None:
        """Run every row through each stream's attention.

        Without `on_logits`, the output head and any layers after the last cache are skipped.
        """
        weights, batches = self.weights, make_batches(rows, batch_tokens)
        depth = len(self.layers) if on_logits else max(weights.attention_paths) + 1
        total = (depth + bool(on_logits)) * len(batches)
        progress(Step(stage, 0, total))
        with self._session(), ThreadPoolExecutor(1) as reader, ExitStack() as stack:
            upcoming = reader.submit(weights.read, weights.layer(0))
            outer = weights.outer(with_head=on_logits is not None)
            stack.enter_context(weights.installed(outer, weights.read(outer)))
            with self._explained():
                shell = Shell(self.model, self.layers, self.compute.device)
                carried = self._enter(shell, batches, list(streams), batch_tokens)
            for index in range(depth):
                with weights.installed(weights.layer(index), upcoming.result()):
                    if index + 1 < depth:
                        upcoming = reader.submit(weights.read, weights.layer(index + 1))
                    for number, batch in enumerate(batches):
                        for order, (name, attend) in enumerate(streams.items()):
                            first = number == order == 0
                            self._advance(index, batch, carried[number][name], attend, first)
                        progress(Step(stage, index * len(batches) + number + 1, total))
                    if after_layer and index in weights.attention_paths:
                        after_layer(index)
            if on_logits:
                for number, batch in enumerate(batches):
                    for logits in self._logits(shell, batch, carried[number]):
                        on_logits(logits)
                    progress(Step(stage, depth * len(batches) + number + 1, total))

    def _enter(
        self, shell: Shell, batches: list[Batch], streams: list[Stream], batch_tokens: int
    ) -> list[dict[Stream, _Carried]]:
        # Each stream enters by itself: layers may leave state for later ones in their arguments.
        shelf = make_shelf(self.compute, batch_tokens)

        def enter(batch: Batch) -> _Carried:
            hidden, calls = shell.enter(batch.ids.to(self.compute.device))
            return _Carried(shelf.keep(hidden), calls)

        return [{name: enter(batch) for name in streams} for batch in batches]

    def _advance(
        self, index: int, batch: Batch, carried: _Carried, attend: Attend, check: bool
    ) -> None:
        with self._explained(), suppress(LayerDone), ExitStack() as stack:
            if path := self.weights.attention_paths.get(index):
                module = self.model.get_submodule(path)
                stack.enter_context(intercepted(module, index, batch.lengths, attend, check))
            hidden = carried.hidden.to(self.compute.device)
            carried.hidden.copy_(carried.calls[index](self.layers[index], hidden))

    def _logits(
        self, shell: Shell, batch: Batch, carried: Mapping[Stream, _Carried]
    ) -> Iterator[Logits[Stream]]:
        """In chunks: float32 logits for 131,072 tokens would take 67 GB."""
        decoder, device = self.checkpoint.decoder, self.compute.device
        rows, width = batch.ids.shape
        real = real_tokens(torch.arange(rows * width).view(rows, width), batch.lengths)
        step = _LOGITS_AT_ONCE[device.type] // max(decoder.vocab_size, 1024)
        for tokens in real.split(min(step, decoder.context or step)):
            streams = {}
            for name, stream in carried.items():
                hidden = stream.hidden.flatten(-3, -2)[..., None, tokens, :]
                with self._explained():
                    streams[name] = shell.logits(hidden.to(device))
            yield Logits(streams, torch.tensor(batch.rows)[tokens // width], tokens % width)

    @contextmanager
    def _session(self) -> Iterator[None]:
        on_device = torch.cuda.device(self.compute.device) if self.compute.on_gpu else nullcontext()
        with torch.no_grad(), quiet_transformers(), on_device:
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A failure in the model's own code ends as one of our errors."""
        try:
            yield
        except Exception as error:
            if isinstance(error, KvcalibError) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            if isinstance(error, torch.AcceleratorError):
                raise DeviceError(f"The GPU failed: {cause}", "Check the driver.") from error
            raise UnsupportedError(
                f"{type(self.model).__name__} failed when run a layer at a time: {cause}",
                "If transformers runs this model, report it; `verify --static` still works.",
            ) from error
