"""What a cache of each format gives back, as vLLM 0.36 rounds it. Cited files are in `vllm`."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kvcalib.cache_format import BLOCK, E2M1_LARGEST, E4M3, CacheFormat

from . import fp8

# Veltkamp's constant, which rounds float32's 23 mantissa bits to e4m3's.
SPLITTER = 2.0 ** (23 - E4M3.mantissa_bits) + 1
_LEAST_TOKEN_SCALE = 1e-6
_ROTATION_SEED = 0x9E3779B9


def rounded(x: Tensor, held: CacheFormat, scale: Tensor) -> Tensor:
    """[tokens, heads, dim], in float32. Only some formats read the checkpoint's `scale`."""
    if held.scale == "static":
        return fp8.dequantise(fp8.quantise(x, scale, getattr(torch, held.torch_dtype)), scale)
    if held.torch_dtype == "uint4":
        return _rotated_int4(x.float(), held.spans_zero)
    if held.scale == "token":
        return _BY_TOKEN[held.torch_dtype](x.float())
    by_head = fp8.by_head(scale, x.shape[-2])
    return _in_blocks(x.float() / by_head).clamp(-held.largest, held.largest) * by_head


def to_e4m3(x: Tensor) -> Tensor:
    return fp8.saturate(x, torch.float8_e4m3fn).float()


def _symmetric(largest: float, nearest: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """v1/attention/ops/triton_reshape_and_cache_flash.py: _reshape_cache_per_token_head."""

    def by_token(x: Tensor) -> Tensor:
        scale = (x.abs().amax(-1, keepdim=True) / largest).clamp(min=_LEAST_TOKEN_SCALE)
        return nearest(x * scale.reciprocal()) * scale

    return by_token


def _rotated_int4(x: Tensor, spans_zero: bool) -> Tensor:
    """v1/attention/ops/int4_per_token_head.py: 16 levels and a zero point, after a rotation.

    vLLM rotates Q alike and turns the output back, which is the same as turning K and V back.
    """
    turned, size = rotated(x)
    low, high = turned.aminmax(dim=-1, keepdim=True)
    if spans_zero:
        low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / 15).clamp(min=_LEAST_TOKEN_SCALE)
    zero = _to_integer(-low / scale).clamp(0, 15)
    levels = _to_integer(turned * scale.reciprocal() + zero).clamp(0, 15)
    read: Tensor = ((levels - zero) * scale).unflatten(-1, (-1, size))
    return (read @ _rotation(size, x.device).T).flatten(-2) / size


def rotated(x: Tensor) -> tuple[Tensor, int]:
    """A head as the int4 cache holds it, and how many channels each rotation spans."""
    size = x.shape[-1] & -x.shape[-1]  # the largest power of two that divides the head
    return (x.unflatten(-1, (-1, size)) @ _rotation(size, x.device)).flatten(-2), size


@cache
def _rotation(size: int, device: torch.device) -> Tensor:
    """vLLM's seeded signs, and then Hadamard's matrix, which is not normalised."""
    coins = torch.full((size,), 0.5, dtype=torch.float32)
    signs = 2 * coins.bernoulli(generator=torch.Generator().manual_seed(_ROTATION_SEED)) - 1
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (signs[:, None] * matrix).to(device)


def _in_blocks(x: Tensor) -> Tensor:
    """NVFP4 (model_executor/layers/quantization/utils/nvfp4_emulation_utils.py)."""
    blocks = x.unflatten(-1, (-1, BLOCK))
    scale = to_e4m3(blocks.abs().amax(-1, keepdim=True) / E2M1_LARGEST)
    steps: Tensor = (blocks / scale.clamp(min=E4M3.smallest)).clamp(-E2M1_LARGEST, E2M1_LARGEST)
    # e2m1 goes in halves up to 2, in ones up to 4, and then to 6. Ties go to even.
    spacing = torch.where(steps.abs() < 2, 0.5, torch.where(steps.abs() < 4, 1.0, 2.0))
    return ((steps / spacing).round() * spacing * scale).flatten(-2)


def _to_integer(x: Tensor) -> Tensor:
    """Ties go away from zero."""
    return (x + 0.5 * x.sign()).trunc()


_BY_TOKEN = {
    E4M3.torch_dtype: _symmetric(E4M3.largest, to_e4m3),
    "int8": _symmetric(127, _to_integer),
}
