"""Where hidden states wait between layers: on the GPU, then in host memory, then on disk."""

import mmap
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvcalib.errors import OutputError

from .compute import Compute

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


def offload_budget(compute: Compute, batch_tokens: int) -> OffloadBudget:
    """A run that had to lower its batch size also keeps less in memory."""
    share = min(1.0, batch_tokens / compute.most_batch_tokens)
    gpu_bytes = compute.free_bytes() * _GPU_SHARE * share if compute.on_gpu else 0
    return OffloadBudget(int(gpu_bytes), int(_host_bytes_available() * _HOST_SHARE * share))


def _host_bytes_available() -> int:
    """What the kernel could hand out, within this container's limit if it has one."""
    meminfo, limit = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not meminfo.exists():
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    available = int(meminfo.read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return min(available, int(allowed)) if allowed.isdigit() else available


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
