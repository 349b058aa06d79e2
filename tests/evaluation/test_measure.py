import json
from itertools import product

import numpy as np
import pytest
import torch
import transformers

import kvcalib
from kvcalib.errors import OptionError
from kvcalib.evaluation.figures import confidence_interval
from kvcalib.evaluation.simulator import cache
from kvcalib.evaluation.simulator.advice import fewest
from kvcalib.evaluation.simulator.streams import Streams
from testkit.models.families import stock_logits
from testkit.models.tiny import edit_tensors, save_model
from tests.support.runs import calibrated, codes, rescaled, verified, write_rows


def test_kl_equals_that_of_compressed_tensors_own_fake_quantisation(tiny_llama, sound, tmp_path):
    """transformers rounds K and V itself when it loads our output, and leaves Q alone."""
    pytest.importorskip("compressed_tensors")
    data = write_rows(tmp_path / "rows.jsonl", [96, 50])
    rows = [np.array(json.loads(line)["input_ids"]) for line in data.read_text().splitlines()]
    load = transformers.AutoModelForCausalLM.from_pretrained
    truth, rounded = (
        stock_logits(load(folder, dtype=torch.float32), rows).log_softmax(-1)
        for folder in (tiny_llama, sound)
    )
    quality = verified(sound, data=data, engine="sglang", backend="flashinfer").quality
    expected = (truth.exp() * (truth - rounded)).sum(-1).mean().item()
    assert quality.kl == pytest.approx(expected, rel=0.1)
    agreement = (truth.argmax(-1) == rounded.argmax(-1)).float().mean().item()
    assert quality.top1_agreement == pytest.approx(agreement, abs=0.03)


def test_kl_unscaled_is_the_kl_of_scales_of_one(sound, tiny_llama):
    plain = verified(tiny_llama)
    assert codes(plain) == {"uncalibrated"}
    assert verified(sound).quality.kl_unscaled == pytest.approx(plain.quality.kl)


def test_an_e5m2_cache_is_measured_as_one(tiny_llama):
    e4m3, e5m2 = (
        verified(tiny_llama, kv_cache_dtype=flag, engine="sglang", backend="flashinfer")
        for flag in ("fp8_e4m3", "fp8_e5m2")
    )
    assert 2 < e5m2.quality.kl / e4m3.quality.kl < 8  # one bit fewer: four times the square


def test_each_engine_is_measured_with_its_own_launch(sound):
    both = verified(sound, engine=["vllm", "sglang"])
    assert both.quality == both.qualities["vllm"] == verified(sound).quality
    assert both.qualities["sglang"] == verified(sound, engine="sglang").quality != both.quality


def test_long_rows_are_reported_by_position_and_decoded_in_part(sound, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_DECODE_STEPS", 100)
    result = verified(sound, data=write_rows(tmp_path / "rows.jsonl", [411, 299]), max_length=411)
    bands = result.quality.positions
    assert [(b.start, b.end, b.tokens) for b in bands] == [(0, 256, 512), (256, 411, 198)]
    assert sum(b.kl * b.tokens for b in bands) / 710 == pytest.approx(result.quality.kl)
    assert result.quality.kl_decode == pytest.approx(result.quality.kl, rel=0.3)


def test_decode_takes_a_long_rows_other_tokens_from_prefill(sound, tmp_path, monkeypatch, device):
    monkeypatch.setattr(cache, "MOST_DECODE_STEPS", 100)
    attend, queries = cache.kernels.paged_attention, []

    def counted(q, *args, **options):
        queries.append(len(q))
        return attend(q, *args, **options)

    monkeypatch.setattr(cache.kernels, "paged_attention", counted)
    rows = {"data": write_rows(tmp_path / "rows.jsonl", [400, 400]), "max_length": 400}
    shared = verified(sound, device=device, **rows).quality
    assert queries == [800, 100, 100, 800] * len(shared.layers)  # prefill, decode by row, unscaled
    monkeypatch.setattr(Streams, "followed_by_decode", ())
    apart = verified(sound, device=device, **rows).quality
    assert shared.kl == apart.kl and shared.kl_decode == pytest.approx(apart.kl_decode, rel=0.2)


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_unusable_scales_fail_without_a_run(sound, tmp_path, factor):
    result = verified(rescaled(sound, tmp_path / "out", factor, "k_scale"))
    assert result.quality is None and "not-measured" in codes(result, "info")
    assert not result.ok


def test_no_gain_is_said_where_there_is_none(sound, tmp_path):
    shards = rescaled(sound, tmp_path / "ones", 1)
    edit_tensors(
        shards / "model-kv-scales.safetensors",
        lambda scales: scales.update({n: torch.tensor([2.0]) for n in scales}),
    )
    result = verified(shards)
    assert "no-gain" in codes(result, "info")
    assert result.quality.gain_interval[0] <= 0
    assert result.quality.kl_interval[0] < result.quality.kl < result.quality.kl_interval[1]


@pytest.mark.parametrize("rows", [2, 3, 6, 12])
def test_the_interval_covers_the_true_mean_19_times_in_20(rows):
    random, tokens = np.random.default_rng(0), np.full(rows, 100.0)
    intervals = [
        confidence_interval(tokens * random.normal(3, 1, rows), tokens) for _ in range(4000)
    ]
    assert np.mean([low < 3 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.012)
    assert confidence_interval(tokens[:1], tokens[:1]) is None


@pytest.mark.slow
def test_advice_is_the_fewest_layers_that_meet_the_limit_as_measured(tmp_path, device):
    out = calibrated(save_model(tmp_path / "model", num_hidden_layers=8), tmp_path / "out")
    limit = verified(out, device=device).quality.kl / (4 if device == "cpu" else 2)
    result = verified(out, max_kl=limit, device=device)
    advice, ranked = result.advice, [cost.layer for cost in result.advice.ranking]
    assert not result.ok and "skip-layers" in codes(result, "info")
    count = len(advice.skip_layers)
    assert set(advice.skip_layers) == set(ranked[:count]) and advice.cache_growth == count / 8
    followed = verified(out, skip_layer=advice.skip_layers, max_kl=limit, device=device)
    assert followed.quality.kl == pytest.approx(advice.kl, rel=0.01) and advice.kl <= limit
    assert followed.engines["vllm"].serve_command == advice.serve_command
    assert verified(out, skip_layer=ranked[: count - 1], device=device).quality.kl > limit


@pytest.mark.parametrize("layers", [1, 2, 24, 80])
def test_the_search_for_the_fewest_layers_is_right_from_any_guess_and_short_from_a_good_one(layers):
    for answer, guess in product(range(1, layers + 1), repeat=2):
        passes = []

        def meeting(counts, answer=answer, passes=passes):
            assert all(0 < count < layers for count in counts)
            passes.append(counts)
            return [count for count in counts if count >= answer]

        assert fewest(meeting, guess, layers) == answer
        assert len(passes) <= (
            1 if answer - guess in (0, 1) else 3 if abs(answer - guess) < 4 else 6
        )


def test_the_ranking_follows_each_layer_s_true_cost(tmp_path):
    out = calibrated(save_model(tmp_path / "model", num_hidden_layers=4), tmp_path / "out")
    advice = verified(out, max_kl=verified(out).quality.kl / 2).advice
    for cost in advice.ranking:
        alone = verified(out, skip_layer=sorted(set(range(4)) - {cost.layer})).quality.kl
        assert 0.4 < cost.estimated_kl / alone < 2.5


def test_no_advice_where_nothing_short_of_all_layers_will_do(sound):
    result = verified(sound, max_kl=0)
    assert result.advice is None and "skip-layers" in codes(result, "info")


@pytest.mark.parametrize(
    "options",
    [
        {"skip_layer": [7]},
        {"skip_layer": [0, 1]},
        {"skip_layer": [0], "engine": "sglang"},
        {"tp": 0},
        {"max_kl": -1},
        {"static": True, "server": "http://127.0.0.1:1"},
        {"served_model": "x"},
    ],
    ids=str,
)
def test_wrong_options_are_refused(sound, options):
    with pytest.raises(OptionError):
        kvcalib.verify(sound, **options)
