"""The device and precision that a model runs on."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import DeviceError, OptionError
from kvcalib.progress import Note, Progress

T = TypeVar("T")

# More buys no speed, and other work may share the GPU.
_MOST_ACTIVATION_BYTES = 4 << 30


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def most_batch_tokens(self) -> int:
        """Matrix products gain nothing from larger batches."""
        return 16384 if self.on_gpu else 2048

    def free_bytes(self) -> int:
        """GPU memory that this process could still use, its allocator's idle blocks included."""
        free, total = torch.cuda.mem_get_info(self.device)
        allocated = torch.cuda.memory_allocated(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(free + torch.cuda.memory_reserved(self.device), allowed) - allocated


def choose_compute(checkpoint: Checkpoint, device: str, dtype: str, local_rank: int = 0) -> Compute:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = device.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise OptionError(f"Unknown device {device!r}.", "Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":  # where float32 is also the fastest
        return Compute(torch.device("cpu"), getattr(torch, dtype.replace("auto", "float32")))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise DeviceError(f"There is no {device}: torch sees {count} GPUs.", "Use --device auto.")
    chosen = torch.device("cuda", int(index) if index else local_rank % count)
    return Compute(chosen, getattr(torch, dtype.replace("auto", checkpoint.decoder.dtype)))


def within_memory(
    compute: Compute, bytes_per_token: int, progress: Progress, job: Callable[[int], T]
) -> T:
    """Call `job(batch_tokens)`, and start it again with smaller batches if memory runs out."""
    batch_tokens = compute.most_batch_tokens
    if compute.on_gpu:
        room = min(compute.free_bytes() // 3, _MOST_ACTIVATION_BYTES)
        batch_tokens = min(batch_tokens, max(room // bytes_per_token, 1024))
    while True:
        try:
            return job(batch_tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if batch_tokens <= 512:
                raise DeviceError(
                    f"Out of memory on {compute.device}, even with the smallest batches.",
                    "Lower --max-length, free the device, or use one with more memory.",
                ) from None
        batch_tokens //= 4
        progress(Note(f"Out of memory: starting again with batches of {batch_tokens:,} tokens."))
        if compute.on_gpu:
            torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "can't allocate memory" in str(error)  # the CPU allocator's has no type


def multiply_rate(compute: Compute) -> float:
    """Multiply-adds a second in one large product. On a GPU, this also starts CUDA and cuBLAS."""
    size = 4096 if compute.on_gpu else 512
    x = torch.ones(size, size, device=compute.device, dtype=compute.dtype)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        torch.nn.functional.linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return size**3 / min(seconds)
