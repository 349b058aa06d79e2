import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

import kvcalib
from kvcalib.calibration.edits.store import Store
from kvcalib.errors import CheckpointError, UnsupportedError
from testkit.models.checkpoints import read_tensors
from testkit.models.families import FAMILIES, load_stock, save_family, save_rows, stock_logits
from testkit.models.tiny import edit_tensors, save_model
from tests.support.runs import calibrated, codes

pytestmark = pytest.mark.slow

PROJECTIONS = {"q_proj.weight", "k_proj.weight"}
BIASES = {"q_proj.bias", "k_proj.bias"}
NORMS = {"q_norm.weight", "k_norm.weight"}
PARTIAL = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
}
# model type: (config, the parameters that the factors must go into)
CASES = {
    "llama": ({}, PROJECTIONS),
    "qwen2": ({}, PROJECTIONS | BIASES),
    "cohere": ({}, PROJECTIONS),  # neighbouring channels pair
    "glm4": (PARTIAL, PROJECTIONS | BIASES),  # and only half of them rotate
    "phi3": (PARTIAL, {"qkv_proj.weight"}),
    "gpt_neox": ({"num_key_value_heads": 4}, {"query_key_value.weight", "query_key_value.bias"}),
    "gpt2": ({}, {"c_attn.weight", "c_attn.bias"}),  # no RoPE
    "qwen3": ({}, NORMS),
    "gemma3_text": ({}, NORMS),  # multiplies by one plus the weight
    "olmo2": ({}, NORMS),  # one norm over all heads
    "llama4_text": (
        {"moe_layers": [], "no_rope_layers": [1, 0], "intermediate_size_mlp": 64},
        PROJECTIONS,
    ),
}


def aligned(model, output, **options):
    data = save_rows(output.parent / "rows.jsonl")
    return calibrated(
        model, output, **{"method": "search", "align": True, "data": data, "samples": 2} | options
    )


def digest(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).digest() for file in folder.iterdir()}


def enliven(weights):
    """Biases start at zero and norms at one, where a wrong edit would go unseen."""
    draw = torch.Generator().manual_seed(0)
    for tensor in (tensor for tensor in weights.values() if tensor.ndim == 1):
        tensor += 0.3 * torch.randn(tensor.shape, generator=draw)


@pytest.mark.parametrize("model_type", CASES)
def test_the_function_is_unchanged_and_only_q_and_k_are_edited(
    tmp_path, device, kept_edits, model_type
):
    settings, expected = CASES[model_type]
    model = save_model(tmp_path / "model", model_type, dtype=torch.float32, **settings)
    edit_tensors(model / "model.safetensors", enliven)
    before, source = digest(model), load_file(model / "model.safetensors")
    out = aligned(model, tmp_path / "out", device=device)
    assert digest(model) == before
    written = read_tensors(out)
    changed = {name for name in source if not torch.equal(source[name], written[name])}
    assert {".".join(name.split(".")[-2:]) for name in changed} == expected
    (alignment,) = json.loads((out / "kvcalib.json").read_text())["alignments"]
    assert set(alignment["tensors"]) == changed and alignment["kl"] <= alignment["rounding_kl"]

    stock = load_stock(model)
    truth = stock_logits(stock)
    stock.load_state_dict(stock.state_dict() | {name: written[name] for name in changed})
    for ours, theirs in zip(stock_logits(stock), truth, strict=True):
        assert torch.allclose(ours, theirs, atol=2e-4)


def test_only_the_shards_concerned_are_rewritten(tmp_path, kept_edits):
    model = tmp_path / "model"
    load_stock(save_model(tmp_path / "whole")).save_pretrained(model, max_shard_size="140KB")
    out = aligned(model, tmp_path / "out")
    shards = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    concerned = {file for name, file in shards.items() if name.endswith(tuple(PROJECTIONS))}
    assert concerned < set(shards.values())
    for file in set(shards.values()):
        same = (out / file).read_bytes() == (model / file).read_bytes()
        assert same == (file not in concerned)


def test_an_edit_that_changes_the_model_is_never_written(tiny_llama, tmp_path, monkeypatch):
    real = Store.changes

    def keys_only(store, edit):
        return {name: new for name, new in real(store, edit).items() if "k_proj" in name}

    monkeypatch.setattr(Store, "changes", keys_only)
    with pytest.raises(UnsupportedError, match="rounding noise"):
        aligned(tiny_llama, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_apply_keeps_aligned_scales_with_their_weights(tiny_llama, sound, tmp_path):
    out = aligned(tiny_llama, tmp_path / "out")
    again = calibrated(out, tmp_path / "again")
    for source, model in ((out, tiny_llama), (again, tiny_llama), (sound, out)):
        with pytest.raises(CheckpointError, match="--align edited"):
            kvcalib.apply(source, model, tmp_path / "moved")
    assert not codes(kvcalib.apply(out, again, tmp_path / "moved"))


def test_a_latent_cache_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="MLA"):
        aligned(save_family(tmp_path / "model", FAMILIES["deepseek_v3"]), tmp_path / "out")
