"""The warp-specialised prefill kernel, made to run at lengths short enough to check."""

import random

import pytest
import torch

from benchmarks.paged import make_problem, relative_error
from tests.attention import test_kernel_faults as faults
from tests.support.paged import TOLERANCE, pytorch_attention

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The rows given to each launch of the kernel."""
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("needs Triton 3.6")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    from kvcalib.attention.kernels import prefill, specialised

    launch, given = specialised.launch, []

    def spy(k_tiles, v_tiles, rows, *rest):
        given.append(rows)
        launch(k_tiles, v_tiles, rows, *rest)

    monkeypatch.setattr(prefill, "LONG_QUERIES", 2)
    monkeypatch.setattr(specialised, "launch", spy)
    return given


@pytest.mark.parametrize(
    ("group", "head_dim", "dtype"),
    [(1, 128, torch.bfloat16), (4, 96, torch.float16), (7, 80, torch.bfloat16)],
)
def test_ragged_batches_match_pytorch(launched, group, head_dim, dtype):
    shape = {"heads": 2 * group, "head_dim": head_dim, "dtype": dtype}
    for seed in range(8):
        draw = random.Random(seed)
        lengths = [draw.randint(700, 1500), *draw.sample([1, 2, 127, 128, 129, 192, 193, 900], 4)]
        queries = [lengths[0], *(draw.choice([0, 1, draw.randint(1, n), n]) for n in lengths[1:])]
        problem = make_problem("cuda", lengths, queries, per_head=seed % 2, seed=seed, **shape)
        outputs = (problem.write().attend(), pytorch_attention(problem))
        for actual, expected in zip(*(x.split(queries) for x in outputs), strict=True):
            assert not len(actual) or relative_error(actual, expected) < TOLERANCE["cuda"]
    assert len(launched) == 8 and all(launched)


@pytest.mark.parametrize(
    "fault",
    [
        faults.test_each_scale_is_applied,
        faults.test_error_does_not_grow_with_length,
        faults.test_small_weights_survive_beside_a_sink,
    ],
)
def test_known_faults(launched, fault):
    fault("cuda", "per-head, 128", queries=4)
    assert launched and all(launched)


def test_calls_that_it_does_not_cover_take_the_plain_kernel(launched):
    problem = make_problem("cuda", [300], head_dim=128).write()
    sinks = torch.full([4], 6.0, device="cuda")
    for variant in ({"window": 37}, {"chunk": 96}, {"softcap": 1.5}, {"sinks": sinks}):
        expected = pytorch_attention(problem, **variant)
        assert relative_error(problem.attend(**variant), expected) < TOLERANCE["cuda"]
    assert launched == []
