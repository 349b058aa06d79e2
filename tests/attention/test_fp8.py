"""fp8 rounding, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from kvcalib.attention.fp8 import dequantise, quantise, quantise_query, saturate

TWINS = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.float8_e5m2: ml_dtypes.float8_e5m2}
VALUES = arrays(np.float32, (3, 4, 8), elements=st.floats(-(2.0**20), 2.0**20, width=32))
SCALES = arrays(np.float32, st.sampled_from([1, 2, 4]), elements=st.floats(2**-20, 2**20, width=32))
seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
each_dtype = pytest.mark.parametrize("dtype", TWINS, ids=str)


def rounded(x, dtype):
    limit = float(ml_dtypes.finfo(TWINS[dtype]).max)
    return x.clip(-limit, limit).astype(TWINS[dtype])


def assert_same_bits(ours, theirs):
    np.testing.assert_array_equal(ours.view(torch.uint8).cpu().numpy(), theirs.view(np.uint8))


def per_head(scale):
    return np.repeat(scale, 4 // len(scale))[:, None]


@each_dtype
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(dtype, source, device):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(source)
    numbers, nans = x[~x.isnan()], x[x.isnan()]
    assert_same_bits(saturate(numbers.to(device), dtype), rounded(numbers.float().numpy(), dtype))
    assert saturate(nans.to(device), dtype).float().isnan().all()


@each_dtype
def test_every_tie_and_its_two_neighbours(dtype, device):
    grid = np.arange(256, dtype=np.uint8).view(TWINS[dtype]).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.stack([np.nextafter(ties, grid[:-1]), ties, np.nextafter(ties, grid[1:])])
    ours = saturate(torch.from_numpy(x).to(device), dtype)
    assert_same_bits(ours, rounded(x, dtype))
    assert (ours[1].view(torch.uint8) % 2 == 0).all()


@each_dtype
@seeded
@given(x=VALUES, scale=SCALES)
def test_the_cache_holds_x_over_scale(dtype, x, scale):
    stored = quantise(torch.from_numpy(x), torch.from_numpy(scale), dtype)
    expected = rounded(x / per_head(scale), dtype)
    assert_same_bits(stored, expected)
    read = dequantise(stored, torch.from_numpy(scale))
    np.testing.assert_array_equal(read.numpy(), expected.astype(np.float32) * per_head(scale))
    assert_same_bits(quantise(read, torch.from_numpy(scale), dtype), expected)


@seeded
@given(x=VALUES, scale=SCALES)
def test_the_query_is_multiplied_by_the_reciprocal(x, scale):
    ours = quantise_query(torch.from_numpy(x), torch.from_numpy(scale))
    assert_same_bits(ours, rounded(x * (1 / per_head(scale)), torch.float8_e4m3fn))
