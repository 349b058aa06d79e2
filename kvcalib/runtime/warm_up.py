"""Load the GPU's kernels while transformers is imported. On first use, they take two seconds."""

from contextlib import suppress

import torch

from kvcalib.attention.call import Variant
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.options import DEFAULT_LENGTH

from .attention import Attention
from .compute import Compute
from .elementwise import swiglu
from .maxima import maxima


def warm_up(decoder: Decoder, compute: Compute) -> None:
    """Whatever fails here fails again where it is needed, and is explained there."""
    with suppress(Exception), torch.cuda.device(compute.device):
        shape = next(iter(decoder.shapes.values()))
        heads = (decoder.num_heads, shape.kv_heads, shape.kv_heads)
        q, k, v = (
            torch.ones(1, DEFAULT_LENGTH, count, size, device=compute.device, dtype=compute.dtype)
            for count, size in zip(heads, (shape.k_size, shape.k_size, shape.v_size), strict=True)
        )
        attention = Attention(0, (DEFAULT_LENGTH,), q, k, v, Variant(1.0))
        maxima(attention)
        attention.unquantised()
        # Those of a model's embedding, masks, RoPE and norm, and of the check of its attention.
        x = torch.eye(8, device=compute.device)
        x = (x[x.argmax(0)] @ x.cumsum(0)).cos().sin().round().rsqrt().softmax(0)
        x.allclose(x.mean() / x.norm())
        swiglu(k, k)  # Triton's first launch hashes its own compiler
