"""Faults that other fp8 kernels have had, on every variant of ours."""

import pytest
import torch

from kvcalib.attention import fp8
from testkit.paged import TOLERANCE, make_problem, pytorch_attention, relative_error

pytestmark = pytest.mark.slow

# name: (the problem's shape, the call's options). Windows and chunks still reach far back.
VARIANTS = {
    "plain": ({}, {}),
    "per-head, 128": ({"per_head": True, "head_dim": 128, "kv_heads": 2}, {}),
    "e5m2": ({"cache_dtype": torch.float8_e5m2}, {}),
    "pages of 16, 256": ({"page": 16, "order": "NHD", "head_dim": 256}, {}),
    "window": ({}, {"window": 100_000}),
    "chunk": ({}, {"chunk": 65_536}),
    "softcap": ({}, {"softcap": 50.0}),
    "sinks": ({}, {"sinks": torch.tensor([0.5, 3.0])}),
    "16-bit q": ({}, {"q_scale": None}),
    "512": ({"head_dim": 512}, {}),
    "512, 16-bit q": ({"head_dim": 512}, {"q_scale": None}),
    "latent": ({"latent": True}, {"latent_dim": 48}),
    "wide latent": ({"latent": True, "head_dim": 576}, {"latent_dim": 512}),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
both_phases = pytest.mark.parametrize("queries", [1, 4], ids=["decode", "prefill"])


def pose(device, variant, length, queries):
    shape = {"heads": 2, "kv_heads": 1, "page": 64} | VARIANTS[variant][0]
    return make_problem(device, [length], [queries], **shape)


def solve(problem, variant):
    """Fill the cache. Returns the call's options, and what it should give."""
    options = dict(VARIANTS[variant][1])
    if "sinks" in options:
        options["sinks"] = options["sinks"].to(problem.q.device)
    return options, pytorch_attention(problem.write(), **options)


@every_variant
@both_phases
def test_each_scale_is_applied(device, variant, queries):
    problem = pose(device, variant, 40, queries)
    options, expected = solve(problem, variant)
    out = problem.attend(**options)
    assert relative_error(out, expected) < TOLERANCE[device]
    scales = {name: (problem.scales | options)[name] for name in problem.scales}
    if scales["q_scale"] is not None:
        options["q"] = fp8.quantise_query(problem.q, scales["q_scale"])
        assert torch.equal(problem.attend(**options), out)
    for name in (name for name, scale in scales.items() if scale is not None):
        assert relative_error(problem.attend(**options | {name: scales[name] * 2}), out) > 0.05


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_each_scale_is_applied_on_write(device, name):
    before, after = make_problem(device, [40]), make_problem(device, [40])
    after.scales[name] = after.scales[name] * 2
    halves = (p.write().cache.view(torch.uint8).chunk(2, -1) for p in (before, after))
    same = [torch.equal(a, b) for a, b in zip(*halves, strict=True)]
    assert same == [name != "k_scale", name != "v_scale"]


@every_variant
@both_phases
def test_error_does_not_grow_with_length(device, variant, queries):
    errors = []
    for length in (1024, 131072 if device == "cuda" or variant == "plain" else 8192):
        problem = pose(device, variant, length, queries)
        problem.q *= 0.05  # near-uniform scores
        options, expected = solve(problem, variant)
        errors.append(relative_error(problem.attend(**options), expected))
    assert max(errors) < TOLERANCE[device]
    assert errors[1] < errors[0] + 0.002


@every_variant
@both_phases
def test_small_weights_survive_beside_a_sink(device, variant, queries):
    problem = pose(device, variant, 32768 if device == "cuda" else 4096, queries)
    problem.q *= 0.3
    problem.q[..., 0], problem.k[..., 0] = 12, 0
    problem.k[0], problem.v[0] = 0, 0
    problem.k[0, :, 0] = 10
    options, _ = solve(problem, variant)
    # A score of 15: every other key's weight is near 3e-7 of this one's.
    options["softmax_scale"] = 1 / 8
    expected = pytorch_attention(problem, **options)[..., 1:]
    assert 0 < expected.mean() < 0.05
    out = problem.attend(**options)[..., 1:]
    assert relative_error(out, expected) < TOLERANCE[device]
