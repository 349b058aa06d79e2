"""Bytes a token, and NVFP4's scales, against vLLM's own loader and KV cache specs."""

import json
import random
from collections import Counter
from contextlib import closing

import pytest
import torch

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.prediction import Capacity, LayerCache
from survey.loader import Loader
from testkit.engines.vllm_cases import loaded_scales
from testkit.models import checkpoints as ck
from testkit.models.families import FAMILIES, WINDOW, save_family
from testkit.models.quantise import quantise
from testkit.models.served import save_served
from testkit.models.tiny import edit_json
from tests.oracles.vllm import loader_command
from tests.support.runs import calibrated

PER_TOKEN = ("fp8_per_token_head", "int8_per_token_head", "int4_per_token_head")


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    log = tmp_path_factory.mktemp("loader") / "log"
    with closing(Loader(loader_command()[0], "vllm", log)) as load:
        yield load


def family(folder, name):
    return save_family(folder / name, FAMILIES[name], torch.bfloat16)


def capacity(folder, **options):
    return kvcalib.verify(folder, static=True, **options).capacity


def by_window(layers):
    """vLLM gives an indexer's cache a spec of its own."""
    total = Counter()
    for layer in layers:
        total[layer.window] += layer.bytes_per_token
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "caches"),
    [
        ("qwen3", ("bfloat16", "fp8", *PER_TOKEN)),
        ("gemma4", ("bfloat16", "int4_per_token_head")),  # windows, shared caches, two head sizes
        ("llama4", ("fp8",)),
        ("deepseek_v3", ("bfloat16", "fp8")),
        ("deepseek-v3.2", ("bfloat16",)),
        ("qwen3_next", ("fp8",)),
    ],
)
def test_each_layer_takes_what_vllms_spec_asks_for(loader, tmp_path, name, caches):
    folder = family(tmp_path, name) if name in FAMILIES else save_served(tmp_path, name)
    for cache in caches:
        report = loader({"checkpoint": str(folder), "kv_cache_dtype": cache, "caches": True})
        assert report["loaded"], report["error"]
        theirs = by_window(LayerCache(**spec) for spec in report["caches"].values())
        assert by_window(capacity(folder, kv_cache_dtype=cache).layers) == theirs, cache


@pytest.mark.slow
@pytest.mark.parametrize(("form", "auto"), [(None, "nvfp4"), ("fp8-block", "auto")])
def test_vllms_loader_holds_nvfp4s_scales(loader, tmp_path, form, auto):
    """Only ModelOpt's format can declare that cache, so other weights need the printed flag."""
    model = family(tmp_path, "qwen3")
    model = quantise(model, tmp_path, form).folder if form else model
    output = calibrated(model, tmp_path / "out", cache_dtype="nvfp4")
    assert "--kv-cache-dtype nvfp4" in (output / "README.md").read_text()
    assert loader({"checkpoint": str(output)})["kv_cache_dtype"] == auto
    held = loaded_scales(loader({"checkpoint": str(output), "kv_cache_dtype": "nvfp4"}))
    for layer in json.loads((output / "kvcalib.json").read_text())["layers"]:
        for kind in "qkv":
            meant = [2 * layer[f"{kind}_amax"] / 448]
            assert held[layer["layer"]][f"{kind}_scale"] == pytest.approx(meant, rel=2**-8)


def test_a_window_counts_for_the_tokens_that_it_keeps(tmp_path):
    folder, layer = family(tmp_path, "gemma3"), 2 * 2 * 256
    for length in (WINDOW, 8 * WINDOW):
        held = capacity(folder, engine_args=["--kv-cache-dtype", "fp8", "--max-model-len", length])
        assert held.bytes_per_token == layer + layer * WINDOW // length and held.gain == 2


def test_skipped_layers_and_copies_on_several_ranks_are_counted(sound, tmp_path):
    whole = capacity(sound).bytes_per_token
    assert capacity(sound, skip_layer=[0]).bytes_per_token == 1.5 * whole
    assert [capacity(sound, tp=tp).bytes_per_token for tp in (2, 4)] == [whole, 2 * whole]
    mla = family(tmp_path, "deepseek_v3")
    assert capacity(mla, tp=2).bytes_per_token == 2 * 3 * 576


def test_a_layout_that_is_not_known_is_not_guessed(sound, tmp_path):
    assert capacity(sound, kv_cache_dtype="turboquant_k8v4") is None
    assert capacity(save_served(tmp_path, "deepseek-v4")) is None


def test_a_longer_sequence_never_costs_more_for_each_token():
    chance = random.Random(0)
    for _ in range(200):
        windows = (chance.choice([None, chance.randint(1, 5000)]) for _ in range(4))
        layers = [LayerCache(chance.randint(1, 4096), window) for window in windows]
        lengths = [None, *sorted(chance.sample(range(1, 10_000), 3))]
        sizes = [Capacity.of(layers, layers, length).bytes_per_token for length in lengths]
        assert sizes == sorted(sizes, reverse=True) and sizes[-1] >= by_window(layers)[None]


@pytest.mark.parametrize(
    ("stated", "heads"),
    [
        ({"multi_query": True}, 1),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}, 2),
        ({"multi_query_group_num": 2}, 2),
        ({"n_head_kv": 2}, 2),
        ({}, 2),  # K's rows tell
    ],
    ids=str,
)
def test_scales_and_capacity_count_the_same_kv_heads(tmp_path, stated, heads):
    scales = {n: [0.5] * (4 if n.endswith("q_scale") else heads) for n in ck.sound_scales()}
    folder = ck.make_checkpoint(tmp_path / "model", form="ct-head", scales=scales)
    edit_json(folder / "config.json", lambda c: c.update(stated, num_key_value_heads=None))
    result, size = kvcalib.verify(folder, static=True), open_checkpoint(folder).decoder.head_dim
    assert result.ok and len(result.engines["vllm"].layers[0].k_scale) == heads
    assert result.capacity.layers[0].bytes_per_token == heads * 2 * size
