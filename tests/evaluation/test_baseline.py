"""A KL means little without its baseline: the model's own perplexity, 1.0, and --reference."""

import json
import shutil

import numpy as np
import pytest
import torch

import kvcalib
from kvcalib.errors import OptionError
from testkit.models.families import load_stock, stock_logits
from testkit.models.tiny import edit_json, save_model
from tests.support.runs import (
    calibrated,
    codes,
    finding,
    gated,
    rescaled,
    scale_weights,
    verified,
    write_rows,
)


def broken_copy(model, folder, factors):
    return calibrated(
        scale_weights(shutil.copytree(model, folder / "model"), factors), folder / "out"
    )


@pytest.fixture(scope="module")
def gibberish(tiny_llama, tmp_path_factory):
    """Sure of itself, and wrong."""
    return broken_copy(tiny_llama, tmp_path_factory.mktemp("gibberish"), {"lm_head.weight": 64})


def test_perplexity_and_each_kl_are_stock_transformers(tiny_llama, tmp_path, device):
    other = broken_copy(tiny_llama, tmp_path, {"down_proj.weight": 1.25})
    data = write_rows(tmp_path / "rows.jsonl", [96, 50])
    rows = [np.array(json.loads(line)["input_ids"]) for line in data.read_text().splitlines()]
    models = (load_stock(folder).float() for folder in (tiny_llama, tmp_path / "model"))
    truth, ours = (stock_logits(model, rows).log_softmax(-1) for model in models)
    ids = torch.tensor(np.concatenate(rows)).roll(-1)[:, None]
    followed = [n for n in range(146) if n not in (95, 145)]

    result = verified(other, data=data, reference=tiny_llama, device=device, dtype="float32")
    quality = result.quality
    for figure, stock in ((quality.reference_perplexity, truth), (quality.perplexity_16bit, ours)):
        assert figure == pytest.approx(float((-stock.gather(1, ids)[followed].mean()).exp()), 1e-4)
    weights = float((truth.exp() * (truth - ours)).sum(-1).mean())
    assert quality.kl_weights == pytest.approx(weights, rel=1e-3)
    alone = verified(other, data=data, device=device, dtype="float32").quality
    assert quality.kl_cache == pytest.approx(alone.kl)
    assert quality.kl == pytest.approx(quality.kl_weights + quality.kl_cache, rel=0.15)
    assert quality.perplexity == alone.perplexity != alone.reference_perplexity
    assert result.subject.reference == tiny_llama.name


def test_a_model_that_is_nonsense_is_told_so_and_gets_no_advice_on_its_cache(gibberish, tmp_path):
    result = gated(gibberish, tmp_path, max_kl=0.01)
    assert "high-kl" in codes(result) and "nonsense-model" in codes(result, "doubt")
    assert result.advice is None and not result.confirmed
    assert not any("kvcalib" in f.fix or "--" in f.fix for f in result.findings)
    lenient = gated(gibberish, tmp_path, max_kl=100)
    assert lenient.verdict == "UNCONFIRMED" and not codes(lenient)


def test_with_a_reference_nonsense_is_an_error(gibberish, tiny_llama, tmp_path):
    result = gated(gibberish, tmp_path, reference=tiny_llama, max_kl=1000)
    assert codes(result) == {"nonsense-model"}


def test_bad_weights_are_not_blamed_on_the_cache(tiny_llama, tmp_path):
    other = broken_copy(tiny_llama, tmp_path, {"down_proj.weight": 4})
    assert verified(other).ok
    result = verified(other, reference=tiny_llama)
    assert codes(result) == {"high-weights-kl"} and result.advice is None


def test_a_reference_with_another_vocabulary_is_refused(sound, tmp_path):
    larger = save_model(tmp_path / "larger", vocab_size=300)
    shuffled = save_model(tmp_path / "shuffled")

    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit_json(shuffled / "tokenizer.json", swap)
    for reference in (larger, shuffled):
        with pytest.raises(OptionError, match="another vocabulary"):
            verified(sound, reference=reference)
    with pytest.raises(OptionError, match="takes 64 tokens"):
        verified(sound, reference=save_model(tmp_path / "short", max_position_embeddings=64))
    with pytest.raises(OptionError, match="--reference"):
        kvcalib.verify(sound, static=True, reference=larger)


@pytest.mark.parametrize("samples", [1, 4])
def test_scales_that_do_much_worse_than_none_get_a_warning(sound, tmp_path, samples):
    result = verified(rescaled(sound, tmp_path / "out", 0.28), samples=samples)
    assert result.quality.kl > 2 * result.quality.kl_unscaled
    assert "worse-than-unscaled" in codes(result, "warning")


def test_a_checkpoint_without_scales_hears_nothing_of_its_scales(tiny_llama):
    result = verified(tiny_llama)
    assert codes(result, "info") == {"unit-scale-safe"}
    assert "scales" not in finding(result, "unit-scale-safe").message
