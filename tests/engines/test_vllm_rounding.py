"""vLLM holds some scales in the model's dtype. Our rounding of them must be torch's."""

import math

import pytest
import torch

from kvcalib.cache_format import CacheDtype
from kvcalib.engines.vllm.loading import _rounded

EDGES = [0.0, 65504.0, 65519.0, 65520.0, 2.0**-25, 3.4e38, 1e300, math.inf, math.nan]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_scales_round_as_in_torch(name):
    bits = torch.randint(-(2**31), 2**31, (20_000,), generator=torch.Generator().manual_seed(0))
    ties = [bits >> width << width | 1 << width - 1 for width in (13, 16)]
    values = torch.cat([bits, *ties]).int().view(torch.float32).tolist()
    values += EDGES + [-edge for edge in EDGES]
    expected = torch.tensor(values, dtype=torch.float64).float().to(getattr(torch, name)).double()
    ours = torch.tensor(_rounded(tuple(values), CacheDtype[name.upper()]), dtype=torch.float64)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
