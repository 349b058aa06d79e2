"""The fused Triton kernels. Imported only when a CUDA tensor arrives."""

import torch
from torch import Tensor

from ..call import Call
from . import decode, prefill


def attend(call: Call) -> Tensor:
    if call.q_scale is None and call.q.dtype == torch.float32:
        raise TypeError("on a GPU, a q that is not rounded to fp8 must be bfloat16 or float16")
    out = torch.empty_like(call.q, dtype=call.out_dtype, memory_format=torch.contiguous_format)
    if len(out):
        (decode if call.max_query_len == 1 else prefill).launch(call, out)
    return out
