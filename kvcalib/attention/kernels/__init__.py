"""The fused Triton kernels. Imported only when a CUDA tensor arrives."""

from dataclasses import replace

import torch
from torch import Tensor

from kvcalib.attention.call import Call
from kvcalib.attention.limits import MAX_BEYOND_V, MAX_HEAD_DIM, WIDEST_IN_PREFILL, takes_heads

from . import decode, prefill


def attend(call: Call) -> Tensor:
    if "fits" not in call.memo:
        _check(call)
        call.memo["fits"] = True
    out = call.new_output()
    if not out.numel():
        return out
    if call.max_query_len == 1:
        decode.launch(call, out)
    elif call.latent_dim or call.q.shape[2] > WIDEST_IN_PREFILL:
        decode.launch(_one_query_each(call), out)
    else:
        prefill.launch(call, out)
    return out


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
