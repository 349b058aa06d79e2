"""Carry streams of hidden states through a model, loading each decoder layer once."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvcalib.attention import kernel_for
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.quiet import quiet_transformers
from kvcalib.data.rows import Row
from kvcalib.errors import DeviceError, KvcalibError, UnsupportedError
from kvcalib.progress import Progress, Step

from .attention import real_tokens
from .batches import Batch, make_batches
from .compute import Compute, is_out_of_memory
from .intercept import Attend, intercepted
from .loader import WeightLoader
from .meta_model import build_meta_model, rebuild_buffers
from .offload import offload_budget
from .outer_model import LayerCall, OuterModel

_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 26}
# Not cuDNN's, which builds a plan for each new shape: ragged batches would wait on every one.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LayerDone(Exception):
    """Raised by an `Attend` that has seen all it needs, to spare the rest of the layer."""


@dataclass(frozen=True)
class Lane:
    """Rows, and the named streams that each carry them through an attention of their own.

    With `positions`, one array a row, tokens stand there rather than at 0, 1, 2 and so on.
    """

    rows: Sequence[Row]
    streams: Mapping[Any, Attend]
    positions: Sequence[Row] | None = None


@dataclass(frozen=True)
class Logits:
    """Every stream's [tokens, vocab] logits for some real tokens, and each token's place."""

    streams: Mapping[Any, Tensor]
    rows: Tensor
    positions: Tensor


@dataclass(frozen=True)
class Trial:
    """The loaded layer, on one batch of a lane's first stream, before that stream moves on.

    `run` gives the layer's output under any attention, or None after LayerDone. It keeps nothing.
    """

    layer: int
    lane: Lane
    batch: Batch
    run: Callable[[Attend], Tensor | None]


@dataclass
class _Carried:
    hidden: Tensor
    calls: list[LayerCall]


@dataclass(frozen=True)
class _Load:
    lane: Lane
    batch: Batch
    streams: dict[Hashable, _Carried]


class Runner:
    def __init__(self, checkpoint: Checkpoint, compute: Compute, trust_remote_code: bool) -> None:
        """Builds the model and matches its weights by name, but reads none."""
        self.checkpoint, self.compute = checkpoint, compute
        with quiet_transformers():
            self.model = build_meta_model(checkpoint, compute, trust_remote_code)
            self.weights = WeightLoader(checkpoint, self.model, compute)
            decoder = self.model.get_submodule(self.weights.decoder_path)
            rebuild_buffers(self.model, decoder, compute.device)
        layers = self.model.get_submodule(self.weights.layers_path)
        self.layers = layers[: checkpoint.decoder.num_layers]

    @property
    def resident_bytes(self) -> int:
        """The most weights in memory at once: two layers, the embeddings and the output head."""
        ends = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        outer = sum(weight.numel() for weight in {module.weight for module in ends})
        return (2 * self._largest_layer + outer) * self.compute.dtype.itemsize

    @property
    def _largest_layer(self) -> int:
        return max(sum(p.numel() for p in layer.parameters()) for layer in self.layers)

    @property
    def bytes_per_token(self) -> int:
        """A generous guess at a token's activations: twice the widths that a layer projects to."""
        widths = self._largest_layer // self.checkpoint.decoder.hidden_size
        return 2 * widths * self.compute.dtype.itemsize

    def attention_module(self, layer: int) -> Any:
        return self.model.get_submodule(self.weights.attention_paths[layer])

    def run(
        self,
        rows: Sequence[Row],
        streams: Mapping[Any, Attend],
        *,
        batch_tokens: int,
        stage: str,
        progress: Progress,
        beside: Sequence[Lane] = (),
        on_trial: Callable[[Trial], None] | None = None,
        after_layer: Callable[[int], None] | None = None,
        on_logits: Callable[[Logits], None] | None = None,
    ) -> None:
        """Run `rows` through each stream's attention, and the lanes `beside` them through theirs.

        `on_trial` and `after_layer` are called for each layer with a cache, while it is loaded.
        Without `on_logits`, the output head and any layers after the last cache are skipped.
        """
        weights, lanes = self.weights, [Lane(rows, streams), *beside]
        depth = len(self.layers) if on_logits else max(weights.attention_paths) + 1
        if not any(lane.rows for lane in lanes):  # there are more ranks than rows
            return
        with self._session() as stack, ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(weights.read, weights.layer(0))
            outer = weights.outer(with_head=on_logits is not None)
            stack.enter_context(weights.installed(outer, weights.read(outer)))
            with self._explained():
                shell = OuterModel(self.model, self.layers, self.compute.device)
                loads = self._enter(shell, lanes, batch_tokens)
            total = (depth + bool(on_logits)) * len(loads)
            steps = (Step(stage, done, total) for done in range(total + 1))
            progress(next(steps))
            for index in range(depth):
                cached = index in weights.attention_paths
                with weights.installed(weights.layer(index), upcoming.result()):
                    for load in loads:
                        self._advance(index, load, load is loads[0], on_trial if cached else None)
                        # An upload holds up launches, so it waits for a backlog on the device.
                        if load is loads[len(loads) // 4] and index + 1 < depth:
                            upcoming = reader.submit(weights.read, weights.layer(index + 1))
                        progress(next(steps))
                    if after_layer and cached:
                        after_layer(index)
            if on_logits:
                for load in loads:
                    for logits in self._logits(shell, load):
                        on_logits(logits)
                    progress(next(steps))

    def _enter(self, shell: OuterModel, lanes: Sequence[Lane], batch_tokens: int) -> list[_Load]:
        # Each stream enters by itself: layers may leave state for later ones in their arguments.
        shelf, device = offload_budget(self.compute, batch_tokens), self.compute.device

        def enter(batch: Batch) -> _Carried:
            positions = None if batch.positions is None else batch.positions.to(device)
            hidden, calls = shell.enter(batch.ids.to(device), positions)
            return _Carried(shelf.keep(hidden), calls)

        return [
            _Load(lane, batch, {name: enter(batch) for name in lane.streams})
            for lane in lanes
            for batch in make_batches(lane.rows, batch_tokens, lane.positions)
        ]

    def _advance(
        self, index: int, load: _Load, check: bool, on_trial: Callable[[Trial], None] | None
    ) -> None:
        for order, (name, carried) in enumerate(load.streams.items()):
            call = partial(self._call_layer, index, load.batch, carried)
            if on_trial and order == 0:
                on_trial(Trial(index, load.lane, load.batch, call))
            out = call(load.lane.streams[name], check and order == 0)
            if out is not None:
                stays = out.is_cuda and carried.hidden.is_cuda
                carried.hidden = out if stays else carried.hidden.copy_(out)

    def _call_layer(
        self, index: int, batch: Batch, carried: _Carried, attend: Attend, check: bool = False
    ) -> Tensor | None:
        with self._explained(), suppress(LayerDone), ExitStack() as stack:
            if index in self.weights.attention_paths:
                module = self.attention_module(index)
                stack.enter_context(intercepted(module, index, batch.lengths, attend, check))
            return carried.calls[index](self.layers[index], carried.hidden.to(self.compute.device))
        return None

    def _logits(self, shell: OuterModel, load: _Load) -> Iterator[Logits]:
        """In chunks: float32 logits for 131,072 tokens would take 67 GB."""
        decoder, device, batch = self.checkpoint.decoder, self.compute.device, load.batch
        rows, width = batch.ids.shape
        real = real_tokens(torch.arange(rows * width).view(rows, width), batch.lengths)
        step = _LOGITS_AT_ONCE[device.type] // max(decoder.vocab_size, 1024)
        for tokens in real.split(min(step, decoder.context or step)):
            streams = {}
            for name, carried in load.streams.items():
                hidden = carried.hidden.flatten(-3, -2)[..., None, tokens, :]
                with self._explained():
                    streams[name] = shell.logits(hidden.to(device))
            yield Logits(streams, torch.tensor(batch.rows)[tokens // width], tokens % width)

    @contextmanager
    def _session(self) -> Iterator[ExitStack]:
        compute = self.compute
        with torch.no_grad(), quiet_transformers(), ExitStack() as stack:
            if compute.on_gpu:
                stack.enter_context(torch.cuda.device(compute.device))
                torch.cuda.empty_cache()  # an earlier pass's blocks are of other sizes
                stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            if kernel_for(compute.device) == "triton" and compute.dtype != torch.float32:
                from .fused import fused_steps

                stack.enter_context(fused_steps(self.layers))
            yield stack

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
