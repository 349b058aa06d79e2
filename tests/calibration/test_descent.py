"""The parts of an edit that need no model: a fit's steps, its matrices, and the sink's key."""

from types import SimpleNamespace

import pytest
import torch

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import attention_weights, exact_attention
from kvcalib.cache_format import CacheDtype
from kvcalib.calibration.edits.draws import Draw, draws
from kvcalib.calibration.edits.forms import Change, _exponential
from kvcalib.calibration.edits.loss import _CHANGE_WEIGHT, Loss, Turner
from kvcalib.calibration.edits.replay import Replayer
from kvcalib.calibration.edits.rope import Rope, multiply_pairs
from kvcalib.calibration.edits.rounding import FP8_NOISE, ROUNDINGS
from kvcalib.calibration.edits.sink import settle_sink
from kvcalib.calibration.edits.sites import Target
from kvcalib.calibration.sensitivity import Sensitivity
from kvcalib.runtime.attention import Cached
from kvcalib.runtime.precision import by_onednn, in_tf32

HEADS, DIM, KEYS = 8, 64, 64
VARIANT = Variant(DIM**-0.5)


def seeded(seed):
    random = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=random)


def test_replayed_steps_do_what_the_steps_do(device):
    def totals(wrap):
        total, draw = torch.zeros(4, device=device), seeded(0)
        step = wrap(lambda rate, x: total.add_(rate * x.to(device).sum(0)).tanh_())
        for rows in (3, 3, 5, 3, 5, 2):
            step(torch.tensor(rows / 10), draw(rows, 4))
        return total

    replayer = Replayer(torch.device(device))
    for _layer in range(2):
        assert torch.allclose(totals(replayer.replaying), totals(lambda step: step))


def test_a_draw_has_a_power_of_two_of_keys_and_no_query_in_its_padding():
    rows = [Cached(*(1 + torch.rand(3, length, 2, 4))) for length in (1, 50, 70, 100)]
    drawn = list(draws(SimpleNamespace(seed=0, weight=None), rows, 4096, 200, 1 << 13))
    assert {len(draw.k) for draw in drawn} == {1, 64, 128}
    for draw in drawn:
        assert draw.k[draw.at].min() >= 1 and draw.copies[draw.at].min() >= 1
        assert len(draw.q) == len(draw.at) == len(draw.readings)
    assert 2048 < max(draw.positions.max() for draw in drawn) < 4096


@pytest.mark.parametrize("cache", ROUNDINGS)
def test_the_loss_is_the_change_plus_the_noise_to_first_order(device, cache):
    random, rounding, at = seeded(0), ROUNDINGS[cache], torch.arange(KEYS)
    rope = Rope(torch.arange(DIM).view(2, -1), 0.8 ** torch.arange(DIM // 2))
    q, k, v, readings = random(4, KEYS, HEADS, DIM)
    k = k * random(DIM).exp()  # so that it matters which channels share a scale
    change = Change(*(torch.eye(DIM) + random(2, HEADS, DIM, DIM) / 500), random(HEADS, DIM) / 50)

    def turned(x, positions):
        angles = positions[:, None, None] * rope.frequencies
        return multiply_pairs(x, rope.pairs, torch.exp(1j * angles))

    far = at + 100 * (at // 16)
    new_q, new_k = (
        turned(torch.einsum("thd,hde->the", x, matrices), far)
        for x, matrices in ((q, change.q), (k - change.k_mean, change.k))
    )
    scores = attention_weights(turned(q, far), turned(k, far), at, VARIANT).log().requires_grad_()
    truth = torch.einsum("hnt,thd->nhd", scores.softmax(-1), v)
    by_score = torch.autograd.grad(truth, scores, readings)[0] * VARIANT.softmax_scale
    by_score[..., 0] *= rounding.left_of_sink
    of_k = torch.einsum("hnt,nhd,thd->", by_score**2, new_q**2, rounding.variance(new_k))
    of_q = FP8_NOISE * (new_q * torch.einsum("hnt,thd->nhd", by_score, new_k)).square().sum()
    changed = (exact_attention(new_q, new_k, v, at, VARIANT) - truth).square().sum()
    expected = _CHANGE_WEIGHT * changed + of_k + rounding.rounds_q * of_q

    turner = Turner.of(rope, torch.device(device))
    row = turner.unturned(Cached(*(x.to(device) for x in (turned(q, at), turned(k, at), v))))
    rest = (x.to(device) for x in (far, torch.ones(KEYS), at, readings.flatten(1)))
    bench = SimpleNamespace(rounding=rounding, weight=None, projected=lambda x: x)
    loss = Loss(bench, turner, VARIANT, stored=None)
    actual = loss.of(Change(*(x.to(device) for x in change)), Draw(row.q, row.k, row.v, *rest))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_exponential_is_torch_s_and_its_negative_undoes_it(seed):
    matrices = seeded(seed)(4, DIM, DIM) / DIM**0.5  # each stretches by up to 2
    assert torch.allclose(_exponential(matrices), torch.linalg.matrix_exp(matrices), atol=2e-3)
    undone = _exponential(matrices) @ _exponential(-matrices)
    assert torch.allclose(undone, torch.eye(DIM), atol=1e-4)


@pytest.mark.parametrize("cache", [CacheDtype.INT4_PER_TOKEN_HEAD, CacheDtype.NVFP4])
def test_a_settled_sink_rounds_far_better_in_new_rows(device, cache):
    draw, rounding = seeded(0), ROUNDINGS[cache]
    usual_q, at = draw(HEADS, DIM), torch.arange(KEYS, device=device)
    sink = 0.6 * usual_q + draw(HEADS, DIM)

    def row():
        q, k, v = draw(3, KEYS, HEADS, DIM)
        k[0], v[0] = sink * (1 + draw(HEADS, DIM) / 500), 0
        return (usual_q + q / 4).to(device), k.to(device), v.to(device)

    def error(q, k, v, to_q, to_k):
        truth = exact_attention(q, k, v, at, VARIANT)
        q, k = (torch.einsum("thd,hde->the", x, m.to(device)) for x, m in ((q, to_q), (k, to_k)))
        assert torch.allclose(exact_attention(q, k, v, at, VARIANT), truth, atol=1e-4)
        k[:1] = rounding.of_cache(k[:1])
        return (exact_attention(q, k, v, at, VARIANT) - truth).square().sum()

    directions = draw(KEYS, HEADS, DIM).to(device)
    samples = [Sensitivity.of(*row(), at, directions, VARIANT) for _ in range(4)]
    edit = settle_sink(Target(torch.arange(DIM).view(2, -1), ()), samples, rounding, seed=0)
    new, same = [row() for _ in range(8)], torch.eye(DIM).expand(HEADS, -1, -1)
    before, after = (sum(error(*x, *maps) for x in new) for maps in ((same,) * 2, (edit.q, edit.k)))
    assert after < 0.4 * before


def test_faster_products_lose_nothing_on_a_cpu_and_are_put_back():
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()

    x, before = seeded(0)(512, 512), settings()
    with by_onednn(), in_tf32():
        assert torch.allclose((x @ x).double(), x.double() @ x.double(), atol=1e-3)
    assert settings() == before
