"""Where hidden states wait between layers: on the GPU, then in host memory, then on disk."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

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


@dataclass(frozen=True)
class _Hierarchy:
    """What one version of cgroups calls things. `controller` is as in /proc/self/cgroup."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


_HIERARCHIES = (
    _Hierarchy(
        controller="",
        limits=("memory.max", "memory.high"),
        usage="memory.current",
        page_cache=("active_file", "inactive_file"),
    ),
    _Hierarchy(
        controller="memory",
        limits=("memory.limit_in_bytes",),
        usage="memory.usage_in_bytes",
        page_cache=("total_active_file", "total_inactive_file"),
    ),
)


def available_bytes(root: Path = Path("/")) -> int:
    """How much more memory this process can take before the kernel swaps or kills.

    It is the least of what the machine has free, and what each cgroup around this process has.
    """
    machine = _counters(root / "proc/meminfo").get("MemAvailable:")
    if machine is None:  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    rooms = [room for folder, names in _cgroups(root) for room in _room(folder, names)]
    return max(0, min([machine * 1024, *rooms]))


def _cgroups(root: Path) -> Iterator[tuple[Path, _Hierarchy]]:
    """Ancestors too: Slurm and Kubernetes limit a parent, and a container sees its own as root."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for names in _HIERARCHIES:
            if names.controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / names.controller
                yield from ((mount / group, names) for group in (own, *own.parents))


def _room(folder: Path, names: _Hierarchy) -> list[int]:
    """Under each limit. Reading a checkpoint fills the page cache, which the kernel gives back."""
    limits = (_text(folder / file) for file in names.limits)
    counters = _counters(folder / "memory.stat")
    reclaimable = sum(counters.get(name, 0) for name in names.page_cache)
    used = max(0, int(_text(folder / names.usage) or 0) - reclaimable)
    return [int(limit) - used for limit in limits if limit.isdigit()]


def _counters(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, _text(file).splitlines())}


def _text(file: Path) -> str:
    """Empty where the kernel has no such file, or hides it."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
