"""The fused Triton kernels. Imported only when a CUDA tensor arrives."""

from dataclasses import replace
from typing import Literal

import torch
import triton
from torch import Tensor
from triton import CompilationError, OutOfResources

from kvcalib.attention.call import Call
from kvcalib.attention.limits import (
    MAX_BEYOND_V,
    MAX_HEAD_DIM,
    WIDEST_IN_PREFILL,
    WIDEST_LATENT,
    specialised_faults,
    takes_heads,
)

from . import decode, prefill
from .common import hardware

# Gluon is experimental, and a later Triton may change it.
_CANNOT_BUILD = ImportError, AttributeError, TypeError, CompilationError, OutOfResources


def attend(call: Call) -> Tensor:
    if "gluon" not in call.memo:
        _check(call)
        call.memo["gluon"] = _gluon_kernel(call)
    out = call.new_output()
    if not out.numel():
        return out
    if call.memo["gluon"] and not specialised_faults:
        try:
            _launch(call, out, call.memo["gluon"])
            return out
        except _CANNOT_BUILD as error:
            specialised_faults.append(f"Triton {triton.__version__} ({type(error).__name__})")
    _launch(call, out, None)
    return out


def _launch(call: Call, out: Tensor, gluon: str | None) -> None:
    if gluon == "wide" and (call.latent_dim or call.max_query_len > 1):
        from . import wide

        wide.launch(call, out)
    elif call.max_query_len == 1:
        decode.launch(call, out)
    elif gluon or call.q.shape[2] <= WIDEST_IN_PREFILL:
        prefill.launch(call, out, is_specialised=bool(gluon))
    else:
        decode.launch(_one_query_each(call), out)


def _gluon_kernel(call: Call) -> Literal["wide", "specialised"] | None:
    """The faster kernel that Hopper has for this call, if any."""
    cache, k_dim, v_dim = call.cache, call.q.shape[2], call.value_dim
    if hardware(cache.device).major != 9 or cache.dtype != torch.float8_e4m3fn:
        return None
    if call.latent_dim:
        is_wide = cache.shape[1] == 1 and WIDEST_IN_PREFILL < k_dim <= WIDEST_LATENT
    else:
        is_wide = call.q_scale is None and k_dim == v_dim == MAX_HEAD_DIM
    is_dense = cache.is_contiguous() or cache.transpose(1, 2).is_contiguous()
    if is_wide and is_dense and (cache.data_ptr() | cache.shape[2] | k_dim) % 16 == 0:
        return "wide"
    fits = v_dim > 32 and k_dim <= MAX_HEAD_DIM
    return "specialised" if fits and call.q_scale is not None else None


def _check(call: Call) -> None:
    """The kernels' limits, beyond those of the reference."""
    if call.q_scale is None and call.q.dtype == torch.float32:
        raise TypeError("on a GPU, a q that is not rounded to fp8 must be bfloat16 or float16")
    if not takes_heads(call.q.shape[2], call.value_dim):
        raise ValueError(
            f"the kernels take an even head size up to {MAX_HEAD_DIM}, and a K that is at most "
            f"{MAX_BEYOND_V} wider than V and no narrower"
        )
    blocks, heads, slots, _ = call.cache.stride()
    if (call.cache.data_ptr() | blocks | heads | slots) % 2:
        raise ValueError("the kernels need even strides in the cache")


def _one_query_each(call: Call) -> Call:
    """Prefill as decode steps, for the heads that only decode's tiles take."""
    tokens = torch.arange(len(call.q) + 1, dtype=call.cu_seqlens_q.dtype, device=call.q.device)
    ends = call.cu_seqlens_q[1:]
    sequences = torch.searchsorted(ends, tokens[:-1], right=True)
    return replace(
        call,
        block_table=call.block_table[sequences],
        cu_seqlens_q=tokens,
        seq_lens=tokens[1:] + (call.seq_lens - ends)[sequences],
        max_query_len=1,
    )
