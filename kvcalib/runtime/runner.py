"""A checkpoint's model, built without weights, and the loader that lends it a part at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from kvcalib.attention import kernel_for
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.quiet import quiet_transformers
from kvcalib.errors import DeviceError, KvcalibError, UnsupportedError

from .attention import USUAL_BACKENDS
from .compute import Compute, is_out_of_memory
from .experts import routed_experts
from .loader import WeightLoader
from .mask import STATIC_ONLY
from .meta_model import build_meta_model, output_head, rebuild_buffers

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class TokenCost:
    """What one token costs in a decoder layer, which sizes the batches and the time to expect.

    `weights` multiply the token, and each of the routed `experts` gets a copy of it.
    """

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


class Runner:
    def __init__(self, checkpoint: Checkpoint, compute: Compute, trust_remote_code: bool) -> None:
        """Builds the model and matches its weights by name, but reads none."""
        self.checkpoint, self.compute = checkpoint, compute
        with quiet_transformers():
            self.model = build_meta_model(checkpoint, compute, trust_remote_code)
            self.weights = WeightLoader(checkpoint, self.model, compute)
            text_model = self.model.get_submodule(self.weights.decoder_path)
            rebuild_buffers(self.model, text_model, compute.device)
        layers, decoder = self.model.get_submodule(self.weights.layers_path), checkpoint.decoder
        self.layers = layers[: decoder.num_layers // decoder.modules_per_layer]

    @property
    def resident_bytes(self) -> int:
        """The most weights in memory at once: two layers, the embeddings and the output head."""
        ends = (self.model.get_input_embeddings(), output_head(self.model))
        outer = sum(weight.numel() for weight in {module.weight for module in ends})
        return (2 * max(map(count_weights, self.layers)) + outer) * self.compute.dtype.itemsize

    @cached_property
    def bytes_per_token(self) -> int:
        """Of activations, in the layer that has the most."""
        most = max(cost.activations(self.checkpoint.decoder.hidden_size) for cost in self._costs)
        return most * self.compute.dtype.itemsize

    def has_room_beside(self, tokens: int) -> bool:
        """Whether so many tokens' activations leave some of the GPU's memory free."""
        compute = self.compute
        return not compute.on_gpu or tokens * self.bytes_per_token < compute.free_bytes()

    def multiply_adds(self, lengths: Sequence[int]) -> tuple[list[int], int]:
        """For rows of these lengths: in each layer, and in the output head. Windows cost little."""
        decoder, tokens = self.checkpoint.decoder, sum(lengths)
        # A token meets half of its row's keys, and as many values.
        attending = sum(length**2 for length in lengths) * decoder.num_heads * decoder.head_dim
        layers = [tokens * cost.weights for cost in self._costs]
        for layer, shape in decoder.shapes.items():
            layers[layer // decoder.modules_per_layer] += 0 if shape.is_windowed else attending
        return layers, tokens * count_weights(output_head(self.model))

    @cached_property
    def _costs(self) -> list[TokenCost]:
        config = self.model.config.get_text_config()
        return [TokenCost.of(layer, config) for layer in self.layers]

    @contextmanager
    def running(self) -> Iterator[None]:
        """torch's and transformers' settings for a pass, all put back afterwards."""
        compute = self.compute
        with torch.no_grad(), quiet_transformers(), compute.products(), ExitStack() as stack:
            stack.enter_context(routed_experts(self.layers))
            if compute.on_gpu:
                stack.enter_context(torch.cuda.device(compute.device))
                torch.cuda.empty_cache()  # an earlier pass's blocks are of other sizes
                stack.enter_context(sdpa_kernel(USUAL_BACKENDS))
                # The host's tensors are small, and its threads would wait on those that read files.
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            if kernel_for(compute.device) == "triton" and compute.dtype != torch.float32:
                from .fused import fused_steps  # Triton comes only with CUDA builds of torch

                stack.enter_context(fused_steps(self.layers))
            yield

    @contextmanager
    def explained(self) -> Iterator[None]:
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
                f"If transformers runs this model on text, report it. {STATIC_ONLY}",
            ) from error


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _number_of(experts: nn.Module) -> int:
    """They are a list of modules, or stacked in [experts, rows, columns] weights."""
    if isinstance(experts, nn.ModuleList):
        return len(experts)
    return next((len(weight) for weight in experts.parameters() if weight.ndim == 3), 0)
