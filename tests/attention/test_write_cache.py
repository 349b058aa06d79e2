import ml_dtypes
import numpy as np
import pytest
import torch

from kvcalib.attention import reference, write_cache
from testkit.paged import make_problem

FORMATS = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.float8_e5m2: ml_dtypes.float8_e5m2}


def stored_keys(problem):
    page = problem.cache.shape[2]
    entries = problem.cache.view(torch.uint8)[problem.slots // page, :, problem.slots % page]
    return entries.chunk(2, -1)[0].cpu()


@pytest.mark.parametrize("cache_dtype", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.0371, 3.0, 1e-4])
def test_every_16_bit_value_rounds_as_ml_dtypes_does(device, cache_dtype, dtype, scale):
    problem = make_problem(device, [512], dtype=dtype, cache_dtype=cache_dtype)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = torch.where(values.isnan(), 0, values).view(512, 2, 64)
    problem.k = values.to(device)
    problem.scales["k_scale"] = torch.tensor([scale], device=device)
    limit = torch.finfo(cache_dtype).max
    with np.errstate(over="ignore"):
        scaled = np.clip(values.float().numpy() / np.float32(scale), -limit, limit)
    expected = scaled.astype(FORMATS[cache_dtype]).view(np.uint8)
    np.testing.assert_array_equal(stored_keys(problem.write()).numpy(), expected)


def test_overflow_saturates_and_nan_stays_nan(device):
    problem = make_problem(device, [1])
    problem.scales["k_scale"].fill_(1)
    problem.k[0, 0, :4] = torch.tensor([500, -1e30, torch.inf, torch.nan])
    stored = stored_keys(problem.write()).view(torch.float8_e4m3fn).float()[0, 0]
    assert stored[:3].tolist() == [448, -448, 448]
    assert stored[3].isnan()


def test_padding_slots_and_other_slots_are_left_alone(device):
    problem = make_problem(device, [20])
    problem.slots[5:] = -1
    written = problem.write().cache.view(torch.uint8) != 0x7F
    assert (
        written.any(-1).any(1).flatten().nonzero().flatten().tolist() == problem.slots[:5].tolist()
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"head_dim": 64, "page": 16, "order": "NHD", "per_head": True},
        {"head_dim": 128, "page": 64, "kv_heads": 8, "heads": 8},
        {"head_dim": 80, "page": 48, "kv_heads": 3, "heads": 3, "dtype": torch.float32},
    ],
    ids=str,
)
def test_kernel_writes_the_reference_s_bytes(shape):
    caches = []
    for write in (write_cache, reference.write_cache):
        problem = make_problem("cuda", [1, 131, 4000], **shape)
        problem.k[::7] *= 40  # far beyond 448 * k_scale
        problem.v = problem.v.transpose(0, 1).contiguous().transpose(0, 1)
        caches.append(problem.write(write).cache.view(torch.uint8))
    assert (caches[1] == 0x7E).any(), "nothing saturated"
    assert torch.equal(*caches)
