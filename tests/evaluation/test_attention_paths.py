"""The quicker ways through a cache, against exact attention on the same rounded values."""

from dataclasses import fields, replace

import pytest
import torch

from kvcalib.attention.call import Variant
from kvcalib.attention.exact import exact_attention
from kvcalib.cache_format import CacheDtype
from kvcalib.evaluation.simulator import cache as simulated
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.evaluation.simulator.probes import Probe
from kvcalib.runtime import attention as runtime
from kvcalib.runtime.attention import Attention, Latent
from kvcalib.scales import LayerScales
from testkit.paged import relative_error

LENGTHS, HEADS = (150, 131), 6
SCALES = (LayerScales(0, (0.008,), (0.008,), (0.008,)),)


def draw(device, *shape):
    return torch.randn(*shape).to(device, torch.float32 if device == "cpu" else torch.bfloat16)


def latent_attention(device, softmax_scale=0.1):
    torch.manual_seed(0)
    latent, up = draw(device, 2, 150, 512), draw(device, HEADS * 256, 512) / 20
    k, v = (latent @ up.T).unflatten(-1, (HEADS, -1)).chunk(2, -1)
    k = torch.cat([k, draw(device, 2, 150, 1, 64).expand(-1, -1, HEADS, -1)], -1)
    q = draw(device, 2, 150, HEADS, 192)
    return Attention(0, LENGTHS, q, k, v, Variant(softmax_scale), Latent(latent, up))


def exactly(cache, attention):
    rounded = cache.rounded(attention)
    rows = zip(*(x.split(LENGTHS) for x in (rounded.q, rounded.k, rounded.v)), strict=True)
    attended = [exact_attention(*row, torch.arange(len(row[0])), attention.variant) for row in rows]
    return attention.expanded(torch.cat(attended))


def path_error(cache, attention):
    change = Probe(attention, cache, None).path(cache.attend(attention))
    return float((change.error / change.size).sqrt().max())


@pytest.mark.parametrize("fp8_query", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_latent_gives_the_same_in_groups_of_heads(phase, fp8_query, device, monkeypatch):
    cache = QuantisedCache(CacheDtype.FP8_E4M3, SCALES, phase, fp8_query)
    attention = latent_attention(device)
    whole, own = Probe(attention, cache, None).ranges(), attention.unquantised()
    monkeypatch.setattr(runtime, "_HEAD_TOKENS", 4 * 300)
    monkeypatch.setattr(simulated, "MOST_DECODE_STEPS", 50)
    assert [some.q.shape[2] for some in attention.in_groups()] == [4, 2]
    assert relative_error(attention.unquantised(), own) < 1e-3
    assert relative_error(cache.attend(attention), exactly(cache, attention)) < 0.025
    assert path_error(cache, attention) < 0.025
    grouped = Probe(attention, cache, None).ranges()
    assert whole.clipped.all() and whole.values[0] == sum(LENGTHS) * HEADS * 576
    for field in fields(whole)[:3]:
        assert getattr(grouped, field.name).allclose(getattr(whole, field.name), rtol=0.02)


def test_an_expanded_latent_is_read_from_the_cache(device, monkeypatch):
    """Large scores are no misreading, though 16-bit keys move them. A misplaced entry is one."""
    cache = QuantisedCache(CacheDtype.FP8_E4M3, SCALES, "prefill", False)
    assert path_error(cache, latent_attention(device, softmax_scale=30.0)) < 0.01
    write = simulated.kernels.write_cache

    def misplaced(k, v, pages, slots, **scales):
        write(k, v, pages, slots.roll(1), **scales)

    monkeypatch.setattr(simulated.kernels, "write_cache", misplaced)
    assert path_error(cache, latent_attention(device)) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("dtype", ["int4_per_token_head", "int8_per_token_head", "nvfp4"])
def test_16_bit_products_lose_nothing_of_rounded_keys(dtype, window):
    """With such scores, rounding those keys again to 16 bits would move the output by over 1%."""
    torch.manual_seed(0)
    q, k, v = (draw("cuda", 2, 150, heads, 128) for heads in (4, 2, 2))
    attention = Attention(0, LENGTHS, q, k, v, Variant(20.0, window))
    cache = QuantisedCache(CacheDtype(dtype), (LayerScales(0),), "prefill", False)
    cache = replace(cache, layers=SCALES) if dtype == "nvfp4" else cache
    assert relative_error(cache.attend(attention), exactly(cache, attention)) < 0.004


@pytest.mark.parametrize("most_steps", [4096, 11])
@pytest.mark.parametrize(
    ("heads", "variant"),
    [(2, {}), (6, {"window": 9, "sinks": True}), (8, {"chunk": 48, "softcap": 2.0}), (40, {})],
)
def test_decode_steps_that_share_their_reads_see_only_their_own_keys(
    heads, variant, most_steps, device, monkeypatch
):
    monkeypatch.setattr(simulated, "MOST_DECODE_STEPS", most_steps)
    torch.manual_seed(0)
    q, k, v = (draw(device, 2, 150, count, 64) for count in (heads, 2, 2))
    if "sinks" in variant:
        variant = variant | {"sinks": torch.linspace(-1, 3, heads, device=device)}
    attention = Attention(0, LENGTHS, q, k, v, Variant(0.2, **variant))
    cache = QuantisedCache(CacheDtype.FP8_E4M3, SCALES, "decode", True)
    expected = exactly(cache, attention)
    out = cache.attend(attention, prefilled=torch.zeros_like(expected, dtype=q.dtype))
    steps = out.flatten(1).any(1)
    assert steps.sum() == sum(min(length, most_steps) for length in LENGTHS)
    assert ((out - expected).norm(dim=2) / expected.norm(dim=2))[steps].max() < 0.006
