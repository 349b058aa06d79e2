"""The kernel for MLA's latent and for heads of 512, which reads the pages in place."""

import random
from dataclasses import replace

import pytest
import torch

from kvcalib.attention import reference
from kvcalib.attention.limits import specialised_faults
from testkit.paged import TOLERANCE, make_problem, pytorch_attention, relative_error

pytestmark = pytest.mark.gpu
DEEPSEEK = {"kv_heads": 1, "head_dim": 576, "latent": True}
both_phases = pytest.mark.parametrize("most_queries", [1, 200], ids=["decode", "prefill"])


@pytest.fixture(autouse=True)
def finished(monkeypatch):
    """An entry for each call that the kernel answered."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    from kvcalib.attention.kernels import wide

    launch, done = wide.launch, []
    monkeypatch.setattr(wide, "launch", lambda *args: done.append(launch(*args)))
    return done


@both_phases
@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        ({"heads": 128, "page": 64}, {}),
        ({"heads": 16, "page": 16, "dtype": torch.float16}, {"window": 300, "q_scale": None}),
        ({"heads": 20, "page": 48, "dtype": torch.float32}, {"chunk": 320, "softcap": 1.5}),
        ({"heads": 96, "page": 256, "head_dim": 512}, {"window": 5, "sinks": True}),
        ({"heads": 3, "page": 128, "head_dim": 352}, {"latent_dim": 320, "sinks": True}),
    ],
)
def test_ragged_batches_match_pytorch(finished, shape, variant, most_queries):
    variant = {"latent_dim": 512} | variant
    if "sinks" in variant:
        variant["sinks"] = torch.linspace(-2, 6, shape["heads"], device="cuda")
    for seed in range(6):
        draw = random.Random(seed)
        lengths = [draw.randint(1500, 3000), *draw.sample([1, 2, 63, 127, 128, 129, 257], seed)]
        queries = [min(n, draw.choice([0, 1, draw.randint(1, most_queries)])) for n in lengths]
        queries[0] = most_queries
        problem = make_problem("cuda", lengths, queries, seed=seed, **DEEPSEEK | shape).write()
        outputs = (problem.attend(**variant), pytorch_attention(problem, **variant))
        for actual, expected in zip(*(x.split(queries) for x in outputs), strict=True):
            assert not len(actual) or relative_error(actual, expected) < TOLERANCE["cuda"]
        assert torch.equal(outputs[0], problem.attend(**variant))
    assert len(finished) == 12


@pytest.mark.parametrize(
    ("shape", "variant", "queries"),
    [
        (DEEPSEEK | {"heads": 128}, {"latent_dim": 512}, [1, 1, 1]),
        (DEEPSEEK | {"heads": 128}, {"latent_dim": 512}, [3, 1, 70]),
        ({"head_dim": 512, "per_head": True}, {}, [3, 129, 700]),
        ({"head_dim": 512, "order": "NHD", "page": 64}, {"window": 200}, [2, 0, 40]),
    ],
)
def test_a_16_bit_q_keeps_16_bits_in_q_and_in_the_weights(finished, shape, variant, queries):
    problem = make_problem("cuda", [3, 129, 1500], queries, **shape)
    problem.v -= 1  # with no mean to hide it, one fp8 term would give an error of 2%
    for size in (1.0, 2.0**-20, 2.0**20):
        options = variant | {"q_scale": None, "softmax_scale": 0.04 / size}
        sized = replace(problem.write(), q=problem.q * size)
        assert relative_error(sized.attend(**options), pytorch_attention(sized, **options)) < 0.003
    assert len(finished) == 3


@pytest.mark.parametrize("heads", [16, 128])
def test_a_long_unsplit_sum_does_not_drift(finished, heads):
    problem = make_problem("cuda", [65536], [1], heads=heads, page=64, **DEEPSEEK).write()
    # More decode steps than multiprocessors, over the same pages, as the check makes them.
    problem.queries, problem.lengths = [1] * 200, list(range(65536 - 199, 65536 + 1))
    problem.q, problem.table = problem.q.repeat(200, 1, 1), problem.table.repeat(200, 1)
    expected = problem.attend(reference.paged_attention, latent_dim=512)
    assert relative_error(problem.attend(latent_dim=512), expected) < 0.003
    assert finished


@both_phases
def test_only_the_pages_in_use_are_read_even_beyond_two_gigabytes(finished, most_queries):
    problem = make_problem("cuda", [1000], [most_queries], heads=16, **DEEPSEEK).write()
    expected = problem.attend(latent_dim=512, window=50)
    spare = (5 << 30) // problem.cache[0].numel()
    cache = problem.cache.new_empty(spare + len(problem.cache), *problem.cache.shape[1:])
    cache[spare:], unseen = problem.cache, 1000 - most_queries - 49
    cache.view(torch.uint8).view(-1, 576)[problem.slots[:unseen] + spare * 16] = 0x7F
    problem.cache, problem.table = cache, problem.table + spare
    problem.table[:, : unseen // 16] = -1
    assert torch.equal(problem.attend(latent_dim=512, window=50), expected)
    assert len(finished) == 2


@both_phases
def test_a_triton_that_cannot_build_it_gets_the_plain_kernel(monkeypatch, request, most_queries):
    request.addfinalizer(specialised_faults.clear)
    monkeypatch.delattr("kvcalib.attention.kernels.wide.launch")
    problem = make_problem("cuda", [300], [most_queries], **DEEPSEEK).write()
    expected = pytorch_attention(problem, latent_dim=512)
    assert relative_error(problem.attend(latent_dim=512), expected) < TOLERANCE["cuda"]
    assert specialised_faults
