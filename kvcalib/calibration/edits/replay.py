"""A fit's step is hundreds of small kernels, which Python launches more slowly than they run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

Step = Callable[..., None]


class Replayer:
    """Turns steps into CUDA graphs. They all share their memory, so keep one for all layers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._latest: CUDAGraph | None = None

    def replaying(self, step: Step) -> Step:
        """`step` takes tensors, changes others only in place, and never waits for the GPU.

        Each shape of its arguments gets a graph. They may come from the host.
        """
        if self._stream is None:
            return step
        graphs: dict[tuple[torch.Size, ...], tuple[CUDAGraph, list[Tensor]]] = {}
        is_warm = False

        def replay(*arguments: Tensor) -> None:
            nonlocal is_warm
            if not is_warm:  # a library cannot set itself up within a graph
                is_warm = True
                return step(*(x.to(self._device) for x in arguments))
            if (shapes := tuple(x.shape for x in arguments)) not in graphs:
                inputs = [torch.empty_like(x, device=self._device) for x in arguments]
                graphs[shapes] = self._captured(step, inputs), inputs
            graph, inputs = graphs[shapes]
            for room, x in zip(inputs, arguments, strict=True):
                room.copy_(x, non_blocking=True)
            return graph.replay()

        return replay

    def _captured(self, step: Step, inputs: list[Tensor]) -> CUDAGraph:
        """`torch.cuda.graph` would also empty the allocator's cache, each time."""
        graph, pool = CUDAGraph(), self._latest.pool() if self._latest else None
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step(*inputs)
            finally:
                graph.capture_end()
        self._latest = graph
        return graph
