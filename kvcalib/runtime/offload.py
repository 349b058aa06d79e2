"""Where hidden states wait between layers: on the GPU, then in host memory, then on disk."""

import os
import tempfile
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcalib.errors import OutputError

from .compute import Compute
from .host_memory import available_bytes

_GPU_SHARE = 0.35  # the rest is for two layers' weights and one batch's activations
_HOST_SHARE = 0.5


@dataclass
class OffloadBudget:
    """The bytes that are still free for hidden states, on the GPU and on the host."""

    gpu_bytes: int
    host_bytes: int

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy of `tensor` in the fastest tier that has room."""
        if tensor.is_cuda and tensor.nbytes <= self.gpu_bytes:
            self.gpu_bytes -= tensor.nbytes
            return tensor.clone()
        if tensor.nbytes <= self.host_bytes:
            self.host_bytes -= tensor.nbytes
            return tensor.to("cpu", copy=True)
        return _on_disk(tensor)


def offload_budget(compute: Compute, batch_tokens: int, ranks_on_node: int) -> OffloadBudget:
    """A run that had to lower its batch size also keeps less in memory.

    The ranks of a node all see the same free host memory, so they split one budget.
    """
    share = min(1.0, batch_tokens / compute.most_batch_tokens)
    gpu_bytes = compute.free_bytes() * _GPU_SHARE * share if compute.on_gpu else 0
    host_bytes = available_bytes() * _HOST_SHARE * share / ranks_on_node
    return OffloadBudget(int(gpu_bytes), int(host_bytes))


def _on_disk(tensor: Tensor) -> Tensor:
    """Map a nameless file, which the kernel removes even if the process is killed."""
    try:
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, tensor.nbytes)  # a full disk fails here
            mapped = torch.from_file(
                f"/proc/self/fd/{file.fileno()}", True, tensor.numel(), dtype=tensor.dtype
            )
    except OSError as error:
        raise OutputError(
            f"No room for hidden states in memory or {tempfile.gettempdir()}: {error.strerror}.",
            "Lower --samples or --max-length, or point TMPDIR at a larger disk.",
        ) from error
    return mapped.view(tensor.shape).copy_(tensor)
