"""A gate judges the worst head, band of positions and kind of text. A mean hides nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import kvcalib
from kvcalib import attention
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.held_out import HeldOut
from kvcalib.evaluation.figures import Parts, Tokens, _largest_run
from kvcalib.evaluation.gates import judge_quality
from kvcalib.evaluation.simulator import streams
from testkit.models.tiny import edit_tensors, save_model
from tests.support.runs import (
    WAIVED,
    calibrated,
    codes,
    finding,
    layers_with,
    rescaled,
    verified,
    write_rows,
)

pytestmark = pytest.mark.slow

EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 256}


def with_head_scale(checkpoint, output, name, head, factor):
    factors = torch.ones(8, 1, 1)
    factors[head] = factor
    rescaled(checkpoint, output, 1)

    def change(scales):
        for key in (key for key in scales if key.endswith(name)):
            scales[key] *= factors.view(scales[key].shape)

    edit_tensors(output / "model-kv-scales.safetensors", change)
    return output


def with_quiet_head(folder, loud_output=False):
    """KV head 3's V is a million times smaller. With `loud_output`, o_proj makes up for it."""

    def change(weights):
        weights["model.layers.0.self_attn.v_proj.weight"][96:128] /= 2**20
        weights["model.layers.0.self_attn.o_proj.weight"][:, 96:128] *= 2**20 if loud_output else 1

    edit_tensors(save_model(folder, **EIGHT_HEADS) / "model.safetensors", change)
    return folder


def spoil(monkeypatch, change):
    """Change what the fp8 streams attend to, where only their KL can show it."""
    real = streams._Probes.through
    monkeypatch.setattr(
        streams._Probes, "through", lambda self, cache, seen: real(self, cache, change(cache, seen))
    )


def negate_v(start, end, phases=("prefill", "decode")):
    def change(cache, seen):
        v = seen.v.clone()
        v[:, start:end] *= -8 if cache.phase in phases else 1
        return replace(seen, v=v)

    return change


@pytest.fixture(scope="module")
def per_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8}
    return calibrated(save_model(folder / "model", **sizes), folder / "out", granularity="head")


@pytest.mark.parametrize(
    ("name", "factor", "code"),
    [("v_scale", 1e7, "underflow"), ("k_scale", 1e7, "underflow"), ("v_scale", 0.1, "clipping")],
)
def test_one_bad_head_is_named_with_its_layer(per_head, tmp_path, device, name, factor, code):
    bad = with_head_scale(per_head, tmp_path / "out", f"1.self_attn.{name}", 5, factor)
    result = verified(bad, max_kl=100, device=device)
    assert codes(result) == {code} and layers_with(result, code) == {1}
    assert f"{name[0].upper()} of KV head 5 " in finding(result, code).message


def test_a_dead_head_fails_among_so_many_that_the_layer_s_share_is_small(tmp_path):
    model = save_model(tmp_path / "model", "gpt2", n_head=16, n_embd=512)
    out = calibrated(model, tmp_path / "out", granularity="head")

    def kill(scales):
        for name in (name for name in scales if ".0." in name and name.endswith("v_scale")):
            scales[name][9] *= 1e7

    edit_tensors(out / "model-kv-scales.safetensors", kill)
    result = verified(out, max_kl=100)
    assert result.quality.layers[0].v.underflowed < result.quality.limits.underflowed
    assert layers_with(result, "underflow") == {0}
    assert "KV head 9 " in finding(result, "underflow").message


def test_an_idle_head_is_no_failure(tmp_path):
    model = with_quiet_head(tmp_path / "model")
    result = kvcalib.calibrate(
        model, tmp_path / "out", samples=4, context=96, device="cpu", **WAIVED
    )
    head = result.quality.layers[0].heads[3]
    assert head.v.underflowed > 0.5 and head.range_error < 1e-4
    assert result.ok


def test_a_quiet_head_that_the_output_needs_fails_until_it_has_its_own_scale(tmp_path):
    model = with_quiet_head(tmp_path / "model", loud_output=True)
    result = verified(calibrated(model, tmp_path / "out"), max_kl=100)
    assert codes(result) == {"underflow"}
    assert "--granularity head" in finding(result, "underflow").fix
    assert verified(calibrated(model, tmp_path / "heads", granularity="head")).ok


def test_a_kernel_that_misreads_one_head_of_many_fails(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "gpt2", n_head=64, n_embd=1024, n_layer=1)
    real = attention.paged_attention

    def faulty(*arguments, **options):
        out = real(*arguments, **options)
        out[:, 7] *= 0.7
        return out

    out = calibrated(model, tmp_path / "out")
    monkeypatch.setattr(attention, "paged_attention", faulty)
    result = verified(out, max_kl=100, samples=1)
    assert result.quality.layers[0].prefill_error < result.quality.limits.kernel_error
    assert any("mismatch" in f.code and "KV head 7" in f.message for f in result.findings)


@pytest.mark.parametrize("phases", [("prefill", "decode"), ("decode",)], ids="+".join)
def test_one_long_bad_row_among_short_ones_names_its_positions(
    sound, tmp_path, monkeypatch, phases
):
    spoil(monkeypatch, negate_v(300, None, phases))
    data = write_rows(tmp_path / "rows.jsonl", [400] + [250] * 15)
    result = verified(sound, data=data, samples=16, max_length=400)
    assert max(result.quality.kl, result.quality.kl_decode) < result.quality.max_kl
    assert codes(result) == {"high-position-kl"}
    (band,) = result.quality.bad_positions
    assert 300 <= band.start < 320 and band.end > 390
    assert (
        f"positions {band.start} to {band.end - 1}" in finding(result, "high-position-kl").message
    )
    assert verified(
        sound, data=data, samples=16, max_kl=result.quality.passing_max_kl, max_length=400
    ).ok


def test_one_bad_kind_of_text_is_named(sound, tmp_path, monkeypatch):
    """Its one row has a length of its own, and so a batch of its own."""
    bad = negate_v(0, None)
    spoil(monkeypatch, lambda cache, seen: bad(cache, seen) if seen.lengths == (60,) else seen)
    data = [
        write_rows(tmp_path / "common.jsonl", [300] * 15),
        write_rows(tmp_path / "rare", [60], 1),
    ]
    result = verified(sound, data=data, samples=16, max_length=300)
    assert result.quality.kl < result.quality.max_kl and "high-kind-kl" in codes(result)
    assert [kind.kind for kind in result.quality.bad_kinds] == ["rare"]


def test_a_few_odd_tokens_fail_no_part(sound, tmp_path, monkeypatch):
    spoil(monkeypatch, negate_v(395, None))
    data = write_rows(tmp_path / "rows.jsonl", [400] + [250] * 7)
    result = verified(sound, data=data, samples=16, max_length=400)
    assert result.quality.positions[1].kl > 2 * result.quality.positions[0].kl and result.ok


@pytest.mark.parametrize("seed", range(20))
def test_the_worst_run_is_the_worst_of_all_runs(seed):
    values = torch.randn(30, generator=torch.Generator().manual_seed(seed)).double() - 0.2
    total, start, end = _largest_run(values)
    assert total == pytest.approx(float(values[start:end].sum()))
    assert total == pytest.approx(max(values[a:b].sum() for b in range(31) for a in range(b + 1)))


@pytest.mark.parametrize(
    ("score", "kernel", "code"),
    [
        (5e4, "triton", "huge-scores"),
        (30, "triton", "prefill-mismatch"),
        (5e4, "reference", "prefill-mismatch"),
    ],
)
def test_a_kernel_s_error_is_put_down_to_huge_scores_only_if_they_explain_it(
    sound, score, kernel, code
):
    result = verified(sound)
    first, second = result.quality.layers
    layers = (first, replace(second, prefill_error=0.07, largest_score=score))
    quality = replace(result.quality, layers=layers, kernel=kernel)
    findings = judge_quality(quality, result.engines["vllm"], open_checkpoint(sound))
    assert [(f.code, f.layer) for f in findings if f.severity == "error"] == [(code, 1)]


def test_the_largest_score_follows_the_weights(tiny_llama, sound, tmp_path):
    model = save_model(tmp_path / "model")
    edit_tensors(
        model / "model.safetensors", lambda w: w["model.layers.0.self_attn.q_proj.weight"].mul_(64)
    )
    loud, plain = (
        verified(x).quality.layers[0] for x in (calibrated(model, tmp_path / "out"), sound)
    )
    assert loud.largest_score == pytest.approx(64 * plain.largest_score, rel=1e-3)


def bad_bands(rows, spoiled):
    """Of a KL that is ruinous at these positions, in every row."""
    tokens = Tokens(HeldOut(tuple(np.array(row, np.int32) for row in rows), "rows"))
    kl = torch.isin(tokens.positions, torch.tensor(spoiled)).double()
    bands = Parts(tokens, [(kl, kl >= 0)] * 2).bad_bands(0.05)
    return [(band.start, band.end) for band in bands]


def test_a_start_that_rows_share_is_evidence_once():
    shared = [[7, 8, 9, row, row, *range(20)] for row in range(100, 132)]
    assert bad_bands(shared, [1, 2]) == [] and bad_bands(shared, [3, 4]) == [(3, 5)]
    assert bad_bands([[*range(20), row] for row in range(32)], range(5, 15)) == [(5, 15)]


def test_first_tokens_alone_fail_no_band():
    rows = [[row, *range(20)] for row in range(100, 132)]
    assert bad_bands(rows, [0]) == [] and bad_bands(rows, [1]) == [(1, 2)]
