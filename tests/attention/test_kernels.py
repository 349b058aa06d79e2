"""The Triton kernels against the reference, at sizes that only a GPU runs."""

import pytest
import torch

from kvcalib.attention import reference
from tests.support.paged import make_problem, relative_error

pytestmark = pytest.mark.gpu
LENGTHS = [1, 2, 3, 7, 16, 63, 64, 65, 129, 257, 1000, 2048, 8192, 32768, 131072]


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_within_one_percent_at_every_length(phase, head_dim):
    errors = {}
    for length in LENGTHS:
        queries = [length if phase == "prefill" else 1]
        shape = {"heads": 8, "kv_heads": 2, "head_dim": head_dim, "page": 64}
        problem = make_problem("cuda", [length], queries, **shape).write()
        out, expected = problem.attend(), problem.attend(reference.paged_attention)
        # The last row has the longest sum, and a whole-output norm could hide it.
        errors[length] = max(relative_error(out, expected), relative_error(out[-1], expected[-1]))
    print(phase, head_dim, {length: round(error, 4) for length, error in errors.items()})
    assert all(error < 0.01 for error in errors.values()), errors


@pytest.mark.parametrize("queries", [[1, 1], [300, 17]])
def test_cache_beyond_two_gigabytes(queries):
    problem = make_problem("cuda", [300, 500], queries, head_dim=128, page=64)
    expected = problem.write().attend()
    spare = (5 << 30) // problem.cache[0].numel()
    problem.cache = problem.cache.new_empty(spare + len(problem.cache), *problem.cache.shape[1:])
    problem.table += spare
    problem.slots += spare * 64
    assert torch.equal(problem.write().attend(), expected)


def test_a_batch_too_large_for_scratch_gives_the_same_output(monkeypatch):
    problem = make_problem("cuda", [300, 5, 700, 128, 40]).write()
    expected = problem.attend()
    monkeypatch.setattr("kvcalib.attention.kernels.prefill.SCRATCH_BYTES", 400_000)
    assert torch.equal(problem.attend(), expected)


def test_a_kernel_failure_is_never_a_fallback(monkeypatch):
    def fail(call, out):
        raise RuntimeError("launch failed")

    monkeypatch.setattr("kvcalib.attention.kernels.prefill.launch", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        make_problem("cuda", [8]).write().attend()
