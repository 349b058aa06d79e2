"""Behaviour of both paths: the reference on a CPU, and the kernels on a GPU."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvcalib.attention import fp8, write_cache
from tests.support.paged import make_problem, relative_error

# The reference loses only the output's rounding; the kernels round P to fp8 as well.
TOLERANCE = {"cpu": 0.003, "cuda": 0.01}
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


def pytorch_attention(problem, **variant):
    """PyTorch's own attention in float64, one sequence at a time, with no paging."""
    scales, dtype = problem.scales | variant, problem.cache.dtype
    q = problem.q
    if scales["q_scale"] is not None:
        q = fp8.dequantise(fp8.quantise_query(q, scales["q_scale"]), scales["q_scale"])
    k = fp8.dequantise(fp8.quantise(problem.k, scales["k_scale"], dtype), scales["k_scale"])
    v = fp8.dequantise(fp8.quantise(problem.v, scales["v_scale"], dtype), scales["v_scale"])
    parts = (q.split(problem.queries), k.split(problem.lengths), v.split(problem.lengths))
    return torch.cat([one_sequence(*part, **variant) for part in zip(*parts, strict=True)])


def one_sequence(q, k, v, window=None, chunk=None, softcap=None, sinks=None, **rest):
    scale = rest.get("softmax_scale") or q.shape[-1] ** -0.5
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    keys = torch.arange(len(k), device=q.device)
    at = keys[len(k) - len(q) :, None]
    seen = (keys <= at) & (keys > at - (window or len(k)))
    seen &= keys // (chunk or len(k)) == at // (chunk or len(k))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * scale
    bias = softcap * torch.tanh(scores / softcap) - scores if softcap else torch.zeros_like(scores)
    bias = bias.masked_fill(~seen, -torch.inf)
    if sinks is not None:  # one more key, with a fixed score and no value
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(0, 1)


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


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
@pytest.mark.parametrize("phase", PHASES)
def test_fault_18_each_scale_is_applied(device, phase, name):
    problem = make_problem(device, [40, 150, 300], PHASES[phase], per_head=True).write()
    stored_q = fp8.quantise_query(problem.q, problem.scales["q_scale"])
    out = problem.attend(q=stored_q)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, problem.attend())
    assert relative_error(out, pytorch_attention(problem)) < TOLERANCE[device]
    changed = problem.attend(q=stored_q, **{name: problem.scales[name] * 2})
    assert relative_error(changed, out) > 0.05


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_fault_18_each_scale_is_applied_on_write(device, name):
    before, after = make_problem(device, [40]), make_problem(device, [40])
    after.scales[name] = after.scales[name] * 2
    halves = (p.write().cache.view(torch.uint8).chunk(2, -1) for p in (before, after))
    same = [torch.equal(a, b) for a, b in zip(*halves, strict=True)]
    assert same == [name != "k_scale", name != "v_scale"]


@pytest.mark.parametrize("queries", [1, 4])
def test_fault_19_error_does_not_grow_with_length(device, queries):
    errors = []
    for length in (1024, 131072):
        problem = make_problem(device, [length], [queries], heads=2, kv_heads=1, page=64).write()
        problem.q *= 0.05  # near-uniform scores
        errors.append(relative_error(problem.attend(), pytorch_attention(problem)))
    assert max(errors) < TOLERANCE[device]
    assert errors[1] < errors[0] + 0.002


@pytest.mark.parametrize("queries", [1, 4])
def test_fault_20_small_weights_survive_beside_a_sink(device, queries):
    problem = make_problem(device, [32768], [queries], heads=2, kv_heads=1, page=64)
    problem.q[..., 0], problem.k[..., 0] = 12, 0
    problem.k[0], problem.v[0] = 0, 0
    problem.k[0, :, 0] = 10  # a score of 15: every other key's weight is near 3e-7 of this one's
    expected = pytorch_attention(problem)
    assert expected.mean() < 0.05
    assert relative_error(problem.write().attend(), expected) < TOLERANCE[device]


@pytest.mark.parametrize("queries", [1, 30])
def test_pages_behind_the_window_may_be_freed(device, queries):
    problem = make_problem(device, [500], [queries]).write()
    problem.cache.view(torch.uint8)[problem.table[0, :26].long()] = 0x7F
    expected = pytorch_attention(problem, window=50)
    assert relative_error(problem.attend(window=50), expected) < TOLERANCE[device]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float8_e4m3fnuz])
def test_fault_a_a_cache_of_another_dtype_is_refused(device, dtype):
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
    with pytest.raises((TypeError, ValueError)):
        problem.attend(**{name: spoil(problem.arguments().get(name))})


@pytest.mark.parametrize(("latent", "rope", "heads"), [(512, 64, 32), (48, 16, 3)])
@pytest.mark.parametrize("queries", [[1, 1], [40, 3]], ids=["decode", "prefill"])
def test_latent_cache_matches_pytorch(device, latent, rope, heads, queries):
    width = latent + rope
    problem = make_problem(device, [40, 700], queries, heads=heads, kv_heads=1, head_dim=width // 2)
    entries, scale = torch.cat([problem.v, problem.k], -1), problem.scales["k_scale"]
    problem.q = torch.cat([problem.q, problem.q.flip(1)], -1)
    write_cache(entries, None, problem.cache, problem.slots, k_scale=scale, v_scale=scale)
    out = problem.attend(latent_dim=latent, v_scale=scale)
    problem.k = problem.v = entries
    expected = pytorch_attention(problem, v_scale=scale)[..., :latent]
    assert relative_error(out, expected) < TOLERANCE[device]
