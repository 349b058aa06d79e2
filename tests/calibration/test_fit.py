"""`--fit`, and the exact edits outside RoPE."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import kvcalib
from kvcalib.calibration.edits import find
from kvcalib.calibration.edits.maps import HeadMap
from kvcalib.calibration.edits.rope import Rope, multiply_pairs, probe_positions
from kvcalib.calibration.edits.store import Store
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.data.held_out import HeldOut, reaching
from kvcalib.data.novelty import distinct_tokens
from kvcalib.data.positions import joined, stands_for, to_the_end, with_jumps, with_quotes
from kvcalib.errors import DataError, OptionError, UnsupportedError
from kvcalib.evaluation.gates import judge_quality
from kvcalib.runtime.attention import Attention
from testkit.models.checkpoints import read_tensors
from testkit.models.families import load_stock, stock_logits
from testkit.models.tiny import edit_tensors, save_model
from tests.support.runs import calibrated, codes, finding, verified, write_rows

pytestmark = pytest.mark.slow

SLOW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}}
CONTEXT = 2048


def outlier_model(folder, model_type="llama", **settings):
    """As in trained models, Q and K are large and nearly constant in a slow rotary pair."""
    settings = SLOW_ROPE | {"max_position_embeddings": CONTEXT} | settings
    model = save_model(folder, model_type, dtype=torch.float32, **settings)

    def change(weights):
        weights["model.embed_tokens.weight"][:, 0] = 0.5
        for name, weight in weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight.view(-1, 32, weight.shape[1])[:, 14, 0] = 1.5
            if name.endswith("_norm.weight") and "self_attn" in name:
                weight += 1.5

    edit_tensors(model / "model.safetensors", change)
    return model


def fitted(model, output, **options):
    data = write_rows(output.parent / "rows.jsonl", [180] * 36)  # enough to prove it on, too
    defaults = {"fit": True, "data": data, "samples": 6, "device": "cpu"}
    return kvcalib.calibrate(model, output, **defaults | options)


def gated(checkpoint, folder, **options):
    """A check on enough rows of random ids to fill the context."""
    data = write_rows(folder / "held-out.jsonl", [260] * 12, seed=99)
    return kvcalib.verify(checkpoint, data=data, samples=4, device="cpu", **options)


def record(folder):
    return json.loads((folder / "kvcalib.json").read_text())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return outlier_model(tmp_path_factory.mktemp("outliers") / "model")


@pytest.fixture(scope="module")
def proved(source):
    return fitted(source, source.parent / "fit")


def test_the_fit_beats_align_and_is_proved_from_its_source_to_the_end(source, proved, tmp_path):
    quality = proved.quality
    assert proved.ok and proved.confirmed and proved.subject.reference == "model"
    assert (quality.longest_position, quality.longest_row) == (CONTEXT, CONTEXT)
    assert [band.end for band in quality.positions if band.tokens] == [256, 512, 1024, 2048]
    assert 0 < quality.kl_weights < quality.kl < quality.kl_unscaled / 2
    assert finding(proved, "gain").message.startswith("The edit helps")
    aligned = fitted(source, tmp_path / "align", fit=False, align=True, no_verify=True).output
    kls = [gated(out, tmp_path, reference=source).quality.kl for out in (proved.output, aligned)]
    assert kls[0] < 0.7 * kls[1]

    figures = record(proved.output)["verdict"]["engines"]["vllm"]["quality"]
    assert (figures["kl"], figures["kl_weights"]) == (quality.kl, quality.kl_weights)
    (entry,) = record(proved.output)["alignments"]
    assert (entry["context"], entry["fitted_layers"]) == (CONTEXT, [0, 1])


def test_stock_transformers_runs_the_fit_close_to_its_source_over_the_whole_context(source, proved):
    stock, row = load_stock(source), [np.random.default_rng(5).integers(0, 256, CONTEXT)]
    truth = stock_logits(stock, row).log_softmax(-1)
    before, written = load_file(source / "model.safetensors"), read_tensors(proved.output)
    changed = {name for name in before if not torch.equal(before[name], written[name])}
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "k_proj"}
    stock.load_state_dict(stock.state_dict() | {name: written[name] for name in changed})
    kl = (truth.exp() * (truth - stock_logits(stock, row).log_softmax(-1))).sum(-1)
    assert 0 < kl.view(4, -1).mean(1).max() < proved.quality.kl_unscaled / 4


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo2"])
def test_the_fit_helps_with_and_without_norms(tmp_path, device, model_type):
    gemma = {
        "rope_parameters": None,
        "layer_types": ["full_attention"],
        "query_pre_attn_scalar": 32,
    }
    settings = gemma if model_type == "gemma3_text" else {}
    model = outlier_model(tmp_path / "model", model_type, num_hidden_layers=1, **settings)
    result = fitted(model, tmp_path / "out", device=device, dtype="float32")
    assert record(result.output)["alignments"][0]["fitted_layers"] == [0]
    assert result.ok and result.quality.kl < 0.7 * result.quality.kl_unscaled


def test_the_same_seed_gives_the_same_weights(source, tmp_path, device, quick_fit):
    def identity(name, seed):
        result = fitted(source, tmp_path / name, seed=seed, no_verify=True, device=device)
        return record(result.output)["alignments"][0]["id"]

    assert identity("a", 0) == identity("b", 0) != identity("c", 1)


def test_a_layer_falls_back_on_a_weaker_fit(source, tmp_path, monkeypatch, quick_fit):
    def harmful_then_sound(bench, edit, target, *more):
        mixing = torch.eye(32).roll(1, 0).expand(2, -1, -1)
        return [[HeadMap(target.projections, mixing, mixing)], real(bench, edit, target, *more)[0]]

    real = find.fit
    monkeypatch.setattr(find, "fit", harmful_then_sound)
    result = fitted(source, tmp_path / "out")
    assert result.ok and record(result.output)["alignments"][0]["fitted_layers"]


def test_a_layer_keeps_no_fit_that_does_harm(source, tmp_path, monkeypatch):
    def harmful(bench, edit, target, *_):
        mixing = torch.eye(32).roll(bench.layer.index, 0).expand(2, -1, -1)
        return [[HeadMap(target.projections, mixing, mixing)]]

    monkeypatch.setattr(find, "fit", harmful)
    result = fitted(source, tmp_path / "out")
    assert result.ok and record(result.output)["alignments"][0]["fitted_layers"] == []
    exact = gated(result.output, tmp_path, reference=source, dtype="float32")
    assert exact.quality.kl_weights < 1e-6


def test_a_bad_edit_fails_now_and_in_every_later_check(source, tmp_path, monkeypatch, quick_fit):
    real = Store.changes

    def weak_keys(store, edit):
        same = torch.eye(32).expand(2, -1, -1)
        return real(store, edit.then(HeadMap(edit.maps[0].sites, same, same / 16)))

    monkeypatch.setattr(Store, "changes", weak_keys)
    result = fitted(source, tmp_path / "out", max_kl=0.003)
    assert "high-weights-kl" in codes(result)
    assert result.quality.kl_cache < 0.003  # so that measured from itself, it would pass
    assert codes(gated(result.output, tmp_path, max_kl=0.003)) == {"fit-unproven"}
    assert not gated(result.output, tmp_path, max_kl=0.003, reference=source).ok


def test_a_short_fit_is_capped_and_a_longer_launch_fails(source, tmp_path, quick_fit):
    result = fitted(source, tmp_path / "out", context=512)
    assert result.ok and result.quality.longest_position == 512
    assert "--max-model-len 512" in result.engines["vllm"].serve_command
    for length, errors in (("512", set()), ("2048", {"beyond-fitted-context"})):
        line = ["--max-model-len", length]
        assert codes(kvcalib.verify(result.output, static=True, engine_args=line)) == errors


def test_without_its_source_a_fit_is_confirmed_only_by_its_own_record(source, proved, tmp_path):
    alone = gated(proved.output, tmp_path, strict=True)
    assert alone.confirmed and "fit-proven" in codes(alone, "info")
    again = calibrated(proved.output, tmp_path / "again")
    for reference in (None, again):
        result = gated(again, tmp_path, reference=reference)
        assert "fit-unproven" in codes(result, "doubt") and not result.ok and not result.confirmed
    assert "--reference" in finding(result, "fit-unproven").fix
    followed = gated(again, tmp_path, reference=source, strict=True)
    assert followed.ok and followed.confirmed and followed.quality.longest_position == CONTEXT


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "amax"}, "builds on the search"),
        ({"context": CONTEXT + 1}, "beyond the model's context"),
        ({"context": 100, "max_length": 200}, "beyond the --context of 100 tokens"),
        ({"in_place": True}, "keeps that source"),
        ({"samples": 1}, "two rows"),
    ],
    ids=str,
)
def test_a_fit_that_cannot_be_made_is_refused(source, tmp_path, options, cause):
    with pytest.raises((OptionError, DataError), match=cause):
        fitted(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_fitted_weights_are_not_fitted_again(proved, tmp_path):
    with pytest.raises(UnsupportedError, match="fitted already"):
        fitted(proved.output, tmp_path / "out")


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox"])
def test_align_takes_huge_constants_out_of_channels_that_do_not_turn(tmp_path, device, model_type):
    settings = {"num_key_value_heads": 4} if model_type == "gpt_neox" else {}
    model = save_model(tmp_path / "model", model_type, dtype=torch.float32, **settings)

    def constants(weights):
        for name, bias in weights.items():
            if name.endswith("c_attn.bias"):
                bias.view(3, 4, 32)[:2, :, 20:22] = torch.tensor([3.0, 90])[:, None, None]
            if name.endswith("query_key_value.bias"):
                bias.view(4, 3, 32)[:, :2, 20:22] = torch.tensor([3.0, 90])[:, None]

    edit_tensors(model / "model.safetensors", constants)
    options = {"method": "search", "device": device, "dtype": "float32"}
    plain, aligned = (
        verified(calibrated(model, tmp_path / str(a), align=a, **options), reference=model).quality
        for a in (False, True)
    )
    assert aligned.kl < plain.kl / 20 and aligned.kl_weights < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("context", [300, 8192, 1 << 20])
def test_rope_s_frequencies_are_read_off_the_layer(context, dtype):
    pairs, positions = torch.arange(32).view(2, -1), torch.from_numpy(probe_positions(context))
    frequencies = torch.cat([1e4 ** -(torch.arange(12).double() / 12), torch.zeros(4)])
    angles = positions[:, None, None] * frequencies
    heads = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)).double()
    x = multiply_pairs(heads, pairs, torch.polar(torch.ones_like(angles), angles))[None].to(dtype)
    rope = Rope.measured(Attention(0, (len(positions),), x, x, x, None), positions, pairs)
    assert ((rope.frequencies - frequencies).abs() * context).max() < 0.01
    assert (rope.frequencies == 0).tolist() == [False] * 12 + [True] * 4


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(0, 200_000), st.integers(0, 99))
def test_jumps_rise_and_stay_within_the_context(length, room, seed):
    context = length + room
    spread, ending = (
        with_jumps(length, context, np.random.default_rng(seed)),
        to_the_end(length, context),
    )
    for positions in (spread, ending):
        assert len(positions) == length and (np.diff(positions) > 0).all()
        assert 0 <= positions[0] <= positions[-1] < context
    assert ending[-1] == context - 1
    assert length <= math.log2(context) + 2 or ending[0] == spread[0] == 0


@pytest.mark.parametrize("seed", range(20))
def test_a_row_with_jumps_stands_for_every_position_up_to_its_last(seed):
    positions = with_jumps(300, 8192, np.random.default_rng(seed))
    assert stands_for(positions).sum() == pytest.approx(positions[-1] + 1)


@pytest.mark.parametrize(("context", "lengths"), [(200, [200] * 2), (9000, [450])])
def test_rows_are_joined_up_to_the_context(context, lengths):
    rows = joined(np.arange(450).reshape(3, -1), context)
    assert [len(row) for row in rows] == lengths
    assert np.concatenate(rows).tolist() == list(range(sum(lengths)))


@pytest.mark.parametrize("length", [1, 100, 120, 1000, 8192])
def test_quotes_come_from_earlier_in_the_row_and_reach_far_back(length):
    row = np.arange(length, dtype=np.int32)
    back = row - with_quotes(row, np.random.default_rng(0))
    assert row.tolist() == list(range(length)) and (back >= 0).all()
    assert (back > 0).sum() == 24 * max(0, (length - 24) // 96)
    assert length < 1000 or back.max() > length / 2


def test_a_fit_learns_and_is_kept_on_rows_that_ask_for_recall(
    source, tmp_path, monkeypatch, quick_fit
):
    def recording(bench, batches, *more):
        seen.extend([*batches.plain, *batches.unseen_near, *batches.unseen_far])
        return real(bench, batches, *more)

    seen, real = [], find._edit_layer
    monkeypatch.setattr(find, "_edit_layer", recording)
    fitted(source, tmp_path / "out", no_verify=True)
    rows = [row.numpy() for batch in seen for row in batch.ids]
    assert rows and all(distinct_tokens([row]) < len(row) - 10 for row in rows)


def test_a_part_that_the_edit_spoils_is_not_blamed_on_the_cache(source, proved):
    bands = proved.quality.positions
    whole = sum(band.kl_weights * band.tokens for band in bands) / proved.quality.tokens
    assert whole == pytest.approx(proved.quality.kl_weights)
    for kl_weights, code in ((0.5, "high-weights-kl"), (0.001, "high-position-kl")):
        bad = replace(bands[-1], kl=0.6, kl_weights=kl_weights)
        quality = replace(proved.quality, bad_positions=(bad,))
        found = judge_quality(quality, proved.engines["vllm"], open_checkpoint(proved.output))
        (error,) = (each for each in found if each.severity == "error")
        assert error.code == code and error.message.startswith("At positions 1,024 to 2,047")


def test_a_joined_row_repeats_no_passage_that_its_rows_share():
    a, b, c = np.arange(1500, dtype=np.int32).reshape(3, -1)
    rows = tuple(map(np.concatenate, ((a, b), (b, c), (c, a))))
    *_, long = reaching(HeldOut(rows, "rows", spans=(((0, 1000, "prose"),),) * 3), 8192).rows
    assert set(long) == set(range(1500))
    assert distinct_tokens([long]) > 0.9 * len(long)
