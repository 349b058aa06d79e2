"""The fused Triton kernels. Imported only when a CUDA tensor arrives."""

from dataclasses import replace

import torch
from torch import Tensor

from kvcalib.attention.call import Call

from . import decode, prefill

MAX_HEAD_DIM = 256
MAX_LATENT_DIM = 512


def attend(call: Call) -> Tensor:
    _check(call)
    out = call.new_output()
    if not out.numel():
        return out
    if call.max_query_len == 1:
        decode.launch(call, out)
    elif call.latent_dim:
        decode.launch(_one_query_each(call), out)
    else:
        prefill.launch(call, out)
    return out


def _check(call: Call) -> None:
    """The kernels' limits, beyond those of the reference."""
    if call.q_scale is None and call.q.dtype == torch.float32:
        raise TypeError("on a GPU, a q that is not rounded to fp8 must be bfloat16 or float16")
    most = MAX_LATENT_DIM if call.latent_dim else MAX_HEAD_DIM
    if call.value_dim > most or call.q.shape[2] - call.value_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"the kernels take heads up to {MAX_HEAD_DIM}, latents to {MAX_LATENT_DIM}"
        )
    if any(n % 2 for n in (call.value_dim, call.cache.data_ptr(), *call.cache.stride()[:3])):
        raise ValueError("the kernels need an even head size, and even strides in the cache")


def _one_query_each(call: Call) -> Call:
    """MLA's many heads fill a tile by themselves, so its prefill runs as decode steps."""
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
