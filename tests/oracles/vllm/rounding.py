"""Round a tensor to each cache format with vLLM's own code, on a CPU.

    DIR/bin/python rounding.py IN.pt OUT.pt

IN.pt holds pairs of a [tokens, heads, dim] tensor and NVFP4's scale. Without Triton, vLLM's kernels
are plain functions, so they run here on the little of `triton.language` that they use.
"""

import os
import sys
from itertools import product
from types import SimpleNamespace

import torch
from load import ENVIRONMENT, install_platform


class Value(torch.Tensor):
    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else super().to(dtype)


def value(x):
    return torch.as_tensor(x).as_subclass(Value)


class Pointer:
    def __init__(self, tensor, offset=0):
        self.values, self.offset = tensor.view(-1), offset

    def __add__(self, more):
        return Pointer(self.values, self.offset + more)


def load(at, mask=True, other=0):
    mask = value(mask)
    return value(at.values[value(at.offset) * mask]).where(mask, other)


def store(at, x, mask=True):
    offsets = value(at.offset).reshape(-1)
    kept = value(mask).expand(offsets.shape)
    at.values[offsets[kept]] = x.reshape(-1)[kept].to(at.values.dtype)


def launch(module, kernel, x, cache, **constants):
    """One token to a block, and `x` as both K and V. Returns the scales."""
    tokens, heads, size = x.shape
    scales = torch.zeros(tokens, 1, heads)
    pointers = map(Pointer, (x, x, cache, cache, scales, scales, torch.arange(tokens)))
    strides = [*x.stride()[:2] * 2, *cache.stride()[:3] * 2, *scales.stride() * 2]
    arguments = [*pointers, *strides, 1, size, size]
    for place in product(range(tokens), range(heads)):
        module.tl = SimpleNamespace(
            **{name: getattr(torch, name) for name in ("abs", "max", "min", "clamp", "where")},
            **{name: getattr(torch, name) for name in ("float32", "int32", "int64", "uint8")},
            maximum=lambda a, b: a.maximum(value(b)),
            minimum=lambda a, b: a.minimum(value(b)),
            arange=torch.arange,
            program_id=place.__getitem__,
            load=load,
            store=store,
        )
        kernel(*arguments, **constants)
    return scales[:, 0, :, None]


def every_format(x, scale):
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
    from vllm.v1.attention.ops import int4_per_token_head as int4
    from vllm.v1.attention.ops import triton_reshape_and_cache_flash as flash

    tokens, heads, size = x.shape
    padded, found = 1 << (size - 1).bit_length(), {}
    for name, dtype in (("int8", torch.int8), ("fp8", torch.float8_e4m3fn)):
        cache = torch.zeros(tokens, 1, heads, size, dtype=dtype)
        high, low = flash._PER_TOKEN_HEAD_QUANT_PARAMS[dtype]
        limits = {"QUANT_MAX": high, "QUANT_MIN": low, "IS_INT_QUANT": name == "int8"}
        kernel = flash._reshape_cache_per_token_head
        scales = launch(flash, kernel, x, cache, HEAD_SIZE_PADDED=padded, **limits)
        found[f"{name}_per_token_head"] = cache[:, 0].float() * scales

    cache = torch.zeros(tokens, 1, heads, size // 2, dtype=torch.uint8)
    kernel, turned = int4._reshape_cache_int4_kernel, int4.single_rht(x)
    bits = launch(int4, kernel, turned, cache, PACKED_HEAD_PADDED=padded // 2).view(torch.int32)
    levels = torch.stack(int4.unpack_int4_nibbles(cache[:, 0]), -1).flatten(-2)
    read = (levels - (bits & 15)) * (bits & -16).view(torch.float32)
    found["int4_per_token_head"] = int4.single_rht(read, inverse=True) / (size & -size)

    found["nvfp4"] = nvfp4.ref_nvfp4_quant_dequant(x.flatten(0, 1), 1 / scale, 16).view(x.shape)
    return found


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    install_platform()
    torch.save([every_format(*case) for case in torch.load(sys.argv[1])], sys.argv[2])
