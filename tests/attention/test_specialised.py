"""The warp-specialised prefill kernel, on more blocks than the GPU has multiprocessors."""

import random

import pytest
import torch

from kvcalib.attention.limits import specialised_faults
from testkit.models.tiny import save_model
from testkit.paged import TOLERANCE, make_problem, pytorch_attention, relative_error
from tests.attention import test_kernel_faults as faults
from tests.support.runs import all_codes, calibrated, verified

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The arguments of each launch of the kernel."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    from kvcalib.attention.kernels.specialised import Specialised

    launch, given = Specialised.__call__, []
    monkeypatch.setattr(Specialised, "__call__", lambda *args: (given.append(args), launch(*args)))
    return given


@pytest.mark.parametrize(
    ("group", "k", "v", "dtype", "variant"),
    [
        (1, 128, 128, torch.bfloat16, {}),
        (4, 96, 96, torch.float16, {"window": 300}),
        (7, 80, 80, torch.float32, {"chunk": 320}),
        (8, 64, 64, torch.bfloat16, {"window": 128, "sinks": True}),
        (1, 192, 128, torch.bfloat16, {"window": 5, "softcap": 1.5}),
        (2, 256, 256, torch.bfloat16, {"window": 1024}),
        (3, 160, 160, torch.float16, {"softcap": 30.0}),
        (1, 320, 128, torch.bfloat16, {"chunk": 100}),
        (2, 512, 512, torch.bfloat16, {}),
        (1, 384, 320, torch.float16, {"window": 100, "sinks": True}),
    ],
)
def test_ragged_batches_match_pytorch(launched, group, k, v, dtype, variant):
    shape = {"heads": 8 * group, "kv_heads": 8, "head_dim": k, "v_head_dim": v, "dtype": dtype}
    if "sinks" in variant:
        variant = variant | {"sinks": torch.linspace(-2, 6, 8 * group, device="cuda")}
    for seed in range(8):
        draw = random.Random(seed)
        lengths = [draw.randint(2500, 3500), *draw.sample([1, 2, 127, 128, 129, 192, 193, 900], 4)]
        queries = [lengths[0], *(draw.choice([0, 1, draw.randint(1, n), n]) for n in lengths[1:])]
        problem = make_problem("cuda", lengths, queries, per_head=seed % 2, seed=seed, **shape)
        out = problem.write().attend(v_head_dim=v, **variant)
        outputs = (out, pytorch_attention(problem, **variant))
        for actual, expected in zip(*(x.split(queries) for x in outputs), strict=True):
            assert not len(actual) or relative_error(actual, expected) < TOLERANCE["cuda"]
        # Blocks go to whichever program is free, which must not show in the result.
        assert torch.equal(out, problem.attend(v_head_dim=v, **variant))
    assert len(launched) == (32 if v > 256 else 16)  # a pass for each half of a wide V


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
    assert launched


def test_each_key_of_a_tile_gets_its_weight_as_nearly_as_fp8_can(launched):
    problem = make_problem("cuda", [256], [128], heads=32, kv_heads=1, head_dim=128)
    problem.q *= 2
    problem.v[:, 0] = torch.eye(256, 128)  # so the output is the first tile's weights
    actual, expected = (
        problem.write().attend().flatten(0, 1),
        pytorch_attention(problem).flatten(0, 1),
    )
    best, at = expected.max(1, keepdim=True)
    actual, expected = actual.double() / actual.gather(1, at), expected / best
    is_large = expected > 2**-12
    errors = (actual / expected - 1).where(is_large, torch.nan)
    assert errors[is_large].abs().max() < 0.08  # e4m3's own rounding reaches 1/17
    assert errors.square().nanmean().sqrt() < 0.028
    assert errors.nanmean(0).abs().max() < 0.004
    assert (actual - expected)[~is_large].abs().max() < 2**-14
    assert launched


def test_calls_that_it_does_not_cover_take_the_plain_kernel(launched):
    for shape, changes in (
        ({"head_dim": 32}, {}),
        ({"cache_dtype": torch.float8_e5m2}, {}),
        ({}, {"q_scale": None}),
    ):
        problem = make_problem("cuda", [300], **shape).write()
        expected = pytorch_attention(problem, **changes)
        assert relative_error(problem.attend(**changes), expected) < TOLERANCE["cuda"]
    assert launched == []


def test_a_triton_that_cannot_build_it_gets_the_plain_kernel_and_says_so(tmp_path, monkeypatch):
    sound = calibrated(save_model(tmp_path / "model", head_dim=64), tmp_path / "out")
    assert "slower-kernel" not in all_codes(verified(sound, device="cuda"))
    monkeypatch.delattr("kvcalib.attention.kernels.specialised.Specialised.__call__")
    try:
        result = verified(sound, device="cuda")
    finally:
        specialised_faults.clear()
    assert result.ok and result.quality.kernel == "triton"
    assert "slower-kernel" in all_codes(result)
