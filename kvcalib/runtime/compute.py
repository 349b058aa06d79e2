"""The device and precision that a model runs on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import DeviceError, OptionError

from .precision import by_onednn, has_bfloat16_units

# More buys no speed, and other work may share the GPU.
_MOST_ACTIVATION_BYTES = 4 << 30
# Only torch's CUDA allocator has a type for it. CUDA, the CPU allocator, mmap and cuBLAS say:
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "Cannot allocate memory",
    "ALLOC_FAILED",
)


class _ProductsInFloat32(TorchFunctionMode):
    """As matrix units do it: 16-bit inputs are summed in float32, and the sum is rounded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.nn.functional.linear, torch.addmm) or kwargs:
            return func(*args, **kwargs or {})
        return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @property
    def name(self) -> str:
        """The precision, as --dtype spells it."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def most_batch_tokens(self) -> int:
        """Matrix products gain nothing from larger batches."""
        return 16384 if self.on_gpu else 2048

    @contextmanager
    def products(self) -> Iterator[None]:
        """Enter this to multiply matrices. Without units for a dtype, a CPU is slow in it."""
        has_units = self.dtype == torch.bfloat16 and has_bfloat16_units(self.device)
        is_native = self.on_gpu or self.dtype == torch.float32 or has_units
        with by_onednn(), nullcontext() if is_native else _ProductsInFloat32():
            yield

    def batch_tokens(self, bytes_per_token: int, weight_bytes: int) -> int:
        """How many tokens a batch should hold, given the memory that is free now.

        A layer of many experts needs more: each batch reads them all, and gives each few tokens.
        """
        if not self.on_gpu:
            return self.most_batch_tokens
        room = min(self.free_bytes() // 3, max(_MOST_ACTIVATION_BYTES, weight_bytes // 3))
        return min(self.most_batch_tokens, max(room // bytes_per_token, 1024))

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


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and says_out_of_memory(str(error)))


def says_out_of_memory(message: str) -> bool:
    return any(words in message for words in _OUT_OF_MEMORY)


def start_device(compute: Compute) -> None:
    """One matrix product starts CUDA and cuBLAS, which takes seconds."""
    try:
        if compute.on_gpu:
            first_product(compute)
    except Exception as error:  # torch also reports a failed start by assertion, among others
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"{compute.device} did not start: {cause}", "Check the driver, or use --device cpu."
        ) from error


def first_product(compute: Compute) -> None:
    x = torch.ones(4096, 4096, device=compute.device, dtype=compute.dtype)
    torch.nn.functional.linear(x, x)[0, 0].item()
