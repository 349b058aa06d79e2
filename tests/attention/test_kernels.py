"""The Triton kernels against the reference, at sizes that only a GPU runs."""

import pytest
import torch

from kvcalib.attention import kernel_for, reference
from testkit.paged import make_problem, relative_error
from tests.support.runs import verified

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
    def fail(call, out, is_specialised):
        raise RuntimeError("launch failed")

    monkeypatch.setattr("kvcalib.attention.kernels.prefill.launch", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        make_problem("cuda", [8]).write().attend()


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("first", "heads"), [(5, 6), (9000, 18)])
def test_a_new_sequence_length_compiles_nothing(monkeypatch, head_dim, first, heads):
    import triton

    def run(lengths):
        for queries in (lengths, [1] * len(lengths)):
            make_problem("cuda", lengths, queries, heads=heads, head_dim=head_dim).write().attend()

    run([first])
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **event: compiled.append(event["repr"]),
    )
    for lengths in ([16], [17, 2], [128] * 16, [4096], [5001, 3, 77], [9000, 1]):
        run(lengths)
    assert compiled == []
    make_problem("cuda", [5], heads=heads + 4, head_dim=head_dim).write().attend()
    assert compiled, "the hook sees nothing"


def test_a_gpu_without_fp8_units_uses_the_reference_and_says_so(sound, monkeypatch, request):
    request.addfinalizer(kernel_for.cache_clear)
    kernel_for.cache_clear()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    monkeypatch.setattr(
        "kvcalib.attention.kernels.attend", lambda call: pytest.fail("a kernel ran")
    )
    result = verified(sound, device="cuda")
    assert result.ok and result.quality.kernel == "reference"
