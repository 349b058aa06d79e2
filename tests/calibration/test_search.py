import math
import random

import pytest
import torch

import kvcalib
from kvcalib.attention import fp8
from kvcalib.attention.call import Variant
from kvcalib.attention.exact import exact_attention
from kvcalib.calibration import sampling
from kvcalib.calibration.edits import factors
from kvcalib.calibration.search import search_mantissas, searched_scales
from kvcalib.calibration.sensitivity import Sensitivity, rounding_error, rounding_errors
from kvcalib.scales import LayerScales
from testkit.models.tiny import save_model
from tests.support.runs import calibrated, layers_with, written_scales

VARIANT = Variant(0.25)
AT = torch.arange(200)


def rounded(x, scale):
    scale = torch.tensor(scale).flatten() / 32
    return fp8.dequantise(fp8.quantise(x, scale, torch.float8_e4m3fn), scale)


def problem(seed):
    """Large, nearly constant channels, as real models have: these make the mantissa matter."""
    draw = torch.Generator().manual_seed(seed)
    q, k, v, directions = (torch.randn(200, h, 16, generator=draw) for h in (4, 2, 2, 4))
    k[:, 0, 0], k[:, 1, 0] = 7.5 + 0.4 * k[:, 0, 0], 10.6 + 0.4 * k[:, 1, 0]
    q[..., 0] = 8 + 0.2 * q[..., 0]
    return q, k, v, Sensitivity.of(q, k, v, AT, directions, VARIANT)


def true_error(seed, q_scale, k_scale):
    q, k, v, _ = problem(seed)
    exact = exact_attention(q, k, v, AT, VARIANT)
    actual = exact_attention(rounded(q, q_scale), rounded(k, k_scale), v, AT, VARIANT)
    return (actual - exact).square().sum().item()


def test_the_quick_rounding_is_fp8_s():
    x = torch.randn(500, 1, 8, generator=torch.Generator().manual_seed(0))
    x = x.where(x.abs() > 0.01, 1.0)  # normal numbers only
    assert torch.allclose(x + rounding_error(x, torch.tensor(1.3)), rounded(x, 1.3), atol=1e-6)


def test_the_linear_estimate_is_the_true_error():
    sample = problem(0)[3]
    for mantissa in (1.0, 1.3, 1.7):
        scale = torch.full((1, 1, 1, 1), mantissa)
        readings = sample.k_effect(rounding_error(sample.k, scale), sample.q)
        readings += rounding_error(sample.q, scale) * sample.by_query
        estimate = readings.sum(-1).square().sum().item()
        assert estimate == pytest.approx(true_error(0, mantissa, mantissa), rel=0.3)


def test_the_gradient_in_q_is_autograd_s_where_sinks_take_some_weight():
    draw = torch.Generator().manual_seed(0)
    q, k, v, directions = torch.randn(4, 200, 2, 16, generator=draw)
    variant = Variant(0.25, sinks=torch.tensor([1.0, 4.0]))
    sample = Sensitivity.of(q, k, v, AT, directions, variant)
    attended = exact_attention(q.requires_grad_(), k, v, AT, variant)
    (expected,) = torch.autograd.grad(attended, q, directions)
    assert torch.allclose(sample.by_query.transpose(0, 1), expected, atol=1e-5)


def test_the_search_beats_the_usual_scale_on_other_data_and_heads_do_better_still():
    samples = [problem(seed)[3] for seed in range(4)]
    whole, by_head = (
        search_mantissas(samples, per_head, latent=False) for per_head in (False, True)
    )
    usual = sum(true_error(9, 1 + i / 8, 1 + i / 8) for i in range(8)) / 8
    assert (
        true_error(9, by_head["q"], by_head["k"])
        < true_error(9, whole["q"], whole["k"])
        < 0.85 * usual
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_searched_scale_keeps_the_headroom_and_survives_bfloat16(seed):
    draw = random.Random(seed)
    for _ in range(200):
        floor, mantissa = 2 ** draw.uniform(-20, 8), 1 + draw.choice([0, draw.randrange(32)]) / 32
        floors = LayerScales(0, (floor,), (floor,), (floor,))
        (scale,) = searched_scales(floors, dict.fromkeys("qkv", (mantissa,))).k_scale
        assert 2 * math.frexp(scale)[0] == mantissa
        assert torch.tensor(scale).bfloat16().item() == scale
        assert floor <= scale < 2 * floor or (scale == 1 and floor <= 1 <= 16 * floor)


@pytest.mark.parametrize("granularity", ["tensor", "head"])
def test_search_never_goes_below_amax_and_repeats_with_its_seed(
    tiny_llama, tmp_path, device, granularity
):
    def run(name, method):
        options = {"method": method, "granularity": granularity, "device": device}
        return written_scales(calibrated(tiny_llama, tmp_path / name, **options))

    floors, searched = run("amax", "amax"), run("first", "search")
    assert searched == run("second", "search") != floors
    for name, values in searched.items():
        assert all(a >= 0.999 * b for a, b in zip(values, floors[name], strict=True))


def test_stretched_rows_span_the_context_in_order():
    rows = [torch.arange(100).numpy()] * 30
    far, positions = sampling.stretched(rows, 8192, seed=0)
    assert far and all(p[0] == 0 and (p[1:] > p[:-1]).all() and p[-1] < 8192 for p in positions)
    assert max(p[-1] for p in positions) > 6000
    assert sampling.stretched(rows, 128, seed=0) == ([], [])


@pytest.mark.parametrize(("engine", "model_type"), [("vllm", "llama"), ("sglang", "qwen3")])
def test_a_chosen_scale_of_one_is_no_placeholder(tmp_path, monkeypatch, engine, model_type):
    def ones_in_layer_0(floors, mantissas):
        return searched_scales(floors, mantissas) if floors.layer else LayerScales(0)

    monkeypatch.setattr("kvcalib.calibration.observe.searched_scales", ones_in_layer_0)
    model = save_model(tmp_path / "model", model_type)
    out = calibrated(model, tmp_path / "out", method="search", engine=engine)
    assert kvcalib.verify(out, static=True, strict=True, engine=engine).ok
    (out / "kvcalib.json").unlink()
    assert layers_with(kvcalib.verify(out, static=True, engine=engine), "placeholder-scales") == {0}


@pytest.mark.gpu
def test_the_kernel_gives_torchs_rounding_errors():
    x = 30 * torch.randn(3, 77, 80, generator=torch.Generator().manual_seed(0))
    scales = (1 + torch.arange(32) / 32)[5:12, None, None, None]
    expected = rounding_errors(x, scales).bfloat16()
    assert torch.equal(rounding_errors(x.cuda(), scales.cuda()).cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "queries", "pairs"), [(9, 9, 1), (77, 50, 10), (700, 150, 16)])
def test_the_kernel_gives_torchs_costs_of_factors(keys, queries, pairs):
    from kvcalib.calibration import kernel

    torch.manual_seed(0)
    q, directions = torch.randn(2, queries, 6, 2 * pairs, device="cuda")
    k, v = torch.randn(2, keys, 3, 2 * pairs, device="cuda")
    at = torch.arange(keys - queries, keys, device="cuda")
    sample = Sensitivity.of(q, k, v, at, directions, Variant(0.2))
    candidates = torch.randn(13, 3, pairs, dtype=torch.complex64, device="cuda")
    expected = factors._by_torch(sample, candidates)
    torch.testing.assert_close(
        kernel.factor_costs(sample.q, sample.k, sample.by_score, sample.by_query, candidates),
        expected,
        rtol=0.02,
        atol=0,
    )
