"""Faster ways to multiply matrices. Those that are settings of the process are put back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch


def has_bfloat16_units(device: torch.device) -> bool:
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def in_tf32() -> AbstractContextManager[object]:
    """On a GPU's matrix units, whose inputs keep 11 bits."""
    return _precision(torch.backends.cuda.matmul, "tf32")


def by_onednn() -> AbstractContextManager[object]:
    """On a CPU, with every bit kept. On AMD's, oneDNN is over twice as fast as MKL.

    torch calls it only if it may round to bfloat16, which it does only where that is faster.
    """
    return _onednn() if _onednn_keeps_every_bit() else nullcontext()


def _onednn() -> AbstractContextManager[object]:
    return _precision(torch.backends.mkldnn.matmul, "bf16")  # type: ignore[attr-defined]


@cache
def _onednn_keeps_every_bit() -> bool:
    x = torch.rand(256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with _onednn():
        return torch.equal(x @ torch.eye(len(x), dtype=x.dtype), x)


@contextmanager
def _precision(backend: Any, precision: str) -> Iterator[None]:
    before, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = before
