"""Behaviour of both paths: the reference on a CPU, and the kernels on a GPU."""

import random

import pytest
import torch

from kvcalib.attention import write_cache
from testkit.paged import TOLERANCE, make_problem, pytorch_attention, relative_error

PHASES = {"prefill": None, "decode": [1, 1, 1]}
VARIANTS = {
    "plain": {},
    "window": {"window": 37},
    "chunk": {"chunk": 96},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "softmax scale": {"softmax_scale": 0.05},
    "16-bit q": {"q_scale": None},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("phase", PHASES)
def test_variants_match_pytorch(device, phase, variant):
    problem = make_problem(device, [1, 150, 700], PHASES[phase]).write()
    variant = dict(VARIANTS[variant])
    if "sinks" in variant:
        variant["sinks"] = torch.tensor([-2.0, 0.5, 3.0, 6.0], device=device)
    out = problem.attend(**variant)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, pytorch_attention(problem, **variant)) < TOLERANCE[device]


@pytest.mark.parametrize("seed", range(16))
def test_ragged_shapes_match_pytorch(device, seed):
    draw = random.Random(seed)
    lengths = [draw.choice([1, 2, 127, 128, 129, draw.randint(1, 900)]) for _ in range(4)]
    if seed % 2:
        queries = [1, 0, 1, 1]
    else:
        queries = [lengths[0], *(draw.choice([0, 1, draw.randint(1, n), n]) for n in lengths[1:])]
    kv_heads = draw.choice([1, 2, 3])
    problem = make_problem(
        device,
        lengths,
        queries,
        heads=kv_heads * draw.choice([1, 3, 4, 7, 20]),
        kv_heads=kv_heads,
        head_dim=[64, 128, 32, 80, 96, 256, 64, 128][seed // 2],
        page=draw.choice([16, 32, 48, 64, 128]),
        order=draw.choice(["HND", "NHD"]),
        per_head=draw.random() < 0.5,
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        cache_dtype=draw.choice([torch.float8_e4m3fn, torch.float8_e5m2]),
        seed=seed,
    ).write()
    variant = {"window": draw.choice([None, None, 1, 200])}
    expected = pytorch_attention(problem, **variant)
    assert relative_error(problem.attend(**variant), expected) < TOLERANCE[device]


@pytest.mark.parametrize(("k", "v"), [(512, 512), (192, 128), (96, 64), (576, 512)])
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("phase", PHASES)
def test_wide_and_unequal_heads_match_pytorch(device, phase, window, k, v):
    problem = make_problem(device, [1, 70, 300], PHASES[phase], head_dim=k, v_head_dim=v).write()
    out = problem.attend(v_head_dim=v, window=window)
    assert out.shape[1:] == (4, v)
    assert relative_error(out, pytorch_attention(problem, window=window)) < TOLERANCE[device]


@pytest.mark.parametrize("queries", [1, 30])
def test_pages_behind_the_window_may_be_freed(device, queries):
    problem = make_problem(device, [500], [queries]).write()
    problem.cache.view(torch.uint8)[problem.table[0, :26].long()] = 0x7F
    expected = pytorch_attention(problem, window=50)
    assert relative_error(problem.attend(window=50), expected) < TOLERANCE[device]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float8_e4m3fnuz])
def test_a_cache_of_another_dtype_is_refused(device, dtype):
    problem = make_problem(device, [8])
    problem.cache = torch.empty_like(problem.cache, dtype=dtype)
    with pytest.raises(TypeError, match="cache must be"):
        problem.attend()
    with pytest.raises(TypeError, match="cache must be"):
        problem.write(write_cache)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q[:, :3]),
        ("q", lambda q: q[..., :32]),
        ("q", lambda q: q.repeat(1, 1, 2)[..., ::2]),
        ("q", lambda q: q.double()),
        ("cache", lambda cache: cache[0]),
        ("k_scale", lambda scale: scale.repeat(3)),
        ("v_scale", lambda scale: scale.half()),
        ("v_scale", lambda scale: 0.5),
        ("block_table", lambda table: table.float()),
        ("seq_lens", lambda lengths: lengths[:1]),
        ("max_seq_len", lambda length: 10_000),
        ("max_query_len", lambda length: 1),
        ("window", lambda window: 0),
    ],
)
def test_wrong_arguments_raise(device, name, spoil):
    problem = make_problem(device, [8, 20]).write()
    problem.attend()  # a call like an earlier one skips the checks
    with pytest.raises((TypeError, ValueError)):
        problem.attend(**{name: spoil(problem.arguments().get(name))})


@pytest.mark.parametrize(("latent", "rope", "heads"), [(512, 64, 32), (256, 64, 8), (48, 16, 3)])
@pytest.mark.parametrize("queries", [[1, 1], [40, 3]], ids=["decode", "prefill"])
@pytest.mark.parametrize("variant", ["plain", "16-bit q"])
def test_latent_cache_matches_pytorch(device, latent, rope, heads, queries, variant):
    shape = {"heads": heads, "kv_heads": 1, "head_dim": latent + rope, "latent": True}
    problem = make_problem(device, [40, 700], queries, **shape).write()
    options = VARIANTS[variant] | {"latent_dim": latent}
    expected = pytorch_attention(problem, **options)
    assert relative_error(problem.attend(**options), expected) < TOLERANCE[device]
