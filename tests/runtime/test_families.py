"""Every family through the one generic path, held to what stock transformers computes."""

import json
import logging
import shutil
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.runtime.attention import Attention
from kvcalib.runtime.compute import choose_compute
from kvcalib.runtime.loader import WeightLoader
from kvcalib.runtime.runner import Runner
from testkit.engines.vllm_cases import loaded_scales
from testkit.models.families import (
    FAMILIES,
    ROWS,
    load_stock,
    recorded_layers,
    runner_logits,
    save_family,
    save_rows,
    stock_logits,
    stock_run,
)
from testkit.models.tiny import edit_json, edit_tensors
from tests.oracles.vllm import builds_multimodal, loader_command, vllm_load
from tests.support.runs import WAIVED, all_codes

pytestmark = pytest.mark.slow

each_family = pytest.mark.parametrize("name", FAMILIES)
WEIGHTS = "model.safetensors"
QUICK = {"method": "amax", "device": "cpu"}
DEAF_IN_VLLM = {"deepseek_v3"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")


@pytest.fixture(scope="module")
def case(tmp_path_factory, data):
    @cache
    def build(name):
        root = tmp_path_factory.mktemp(name)
        source = save_family(root / "source", FAMILIES[name])
        logits, amax = stock_run(load_stock(source))
        result = calibrate(source, root / "output", data)
        return SimpleNamespace(source=source, logits=logits, amax=amax, result=result)

    return build


def calibrate(source, output, data):
    return kvcalib.calibrate(source, output, data=data, no_verify=True, **QUICK, **WAIVED)


def stored_scales(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= load_file(file)
    return {name: x.item() for name, x in tensors.items() if name.endswith(("k_scale", "v_scale"))}


@each_family
def test_amax_is_that_of_the_models_own_cache(name, case):
    family, run = FAMILIES[name], case(name)
    recorded = recorded_layers(run.result.output)
    assert tuple(recorded) == tuple(sorted(run.amax)) == family.layers
    for layer, seen in recorded.items():
        due = run.amax[family.kv_sharing.get(layer, layer)] | {"q": run.amax[layer]["q"]}
        if name == "deepseek_v3":  # the latent and the positional key share one scale
            due = dict.fromkeys("kv", max(due["k"], due["v"]))
        assert {kind: seen[f"{kind}_amax"] for kind in due} == pytest.approx(due, rel=1e-4)


@each_family
def test_unquantised_logits_are_the_stock_models(name, case):
    run = case(name)
    torch.testing.assert_close(runner_logits(run.source), run.logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "feature"),
    [("gemma2", "softcap"), ("gpt_oss", "sinks"), ("mistral", "window"), ("llama4", "chunk")],
)
def test_these_models_depend_on_their_attention_variant(name, feature, case):
    """Otherwise the comparisons above would pass without it."""
    run, whole = case(name), Attention.unquantised

    def without(attention):
        return whole(replace(attention, variant=replace(attention.variant, **{feature: None})))

    with mock.patch.object(Attention, "unquantised", without):
        assert (runner_logits(run.source) - run.logits).abs().max() > 1e-2


@each_family
def test_the_measured_check_passes(name, case, data):
    options = {"data": data, "context": max(map(len, ROWS)), "device": "cpu", "dtype": "float32"}
    result = kvcalib.verify(case(name).result.output, **options, **WAIVED)
    assert result.ok, result.findings
    assert result.quality.tokens == sum(map(len, ROWS))
    assert 0 < result.quality.kl_decode == pytest.approx(result.quality.kl, rel=0.3)
    assert tuple(layer.layer for layer in result.quality.layers) == FAMILIES[name].layers
    for layer in result.quality.layers:
        assert max(layer.prefill_error, layer.decode_error) < 0.01


@each_family
def test_the_output_reloads_in_transformers(name, case):
    pytest.importorskip("compressed_tensors")
    run = case(name)
    assert "transformers-incompatible" not in all_codes(run.result)
    # Under compressed-tensors, transformers rounds K and V with the written scales.
    error = stock_logits(load_stock(run.result.output)) - run.logits
    assert error.norm() / run.logits.norm() < 0.12


@pytest.mark.parametrize("name", ["llama4", "llama4_multimodal", "gemma4", "gemma4_multimodal"])
def test_plain_weights_declared_as_modelopt_are_read_as_plain(name, case, data, tmp_path):
    run = case(name)
    output = run.result.output
    assert open_checkpoint(output).config["quantization_config"]["quant_method"] == "modelopt"
    torch.testing.assert_close(stock_logits(load_stock(output)), run.logits, atol=0, rtol=0)
    torch.testing.assert_close(runner_logits(output), run.logits, atol=5e-5, rtol=0)
    again = calibrate(output, tmp_path / "again", data).output
    assert stored_scales(again) == stored_scales(output)
    assert open_checkpoint(again).config == open_checkpoint(output).config


@each_family
def test_bfloat16_calibrates_and_verifies(name, device, tmp_path):
    source = save_family(tmp_path / "source", FAMILIES[name], torch.bfloat16)
    data = save_rows(tmp_path / "rows.jsonl", [*ROWS[:3], *(row[::-1] for row in ROWS[:2])])
    options = {"data": data, "samples": 3, "method": "amax", "no_verify": True}
    output = kvcalib.calibrate(
        source, tmp_path / "a", device=device, dtype="bfloat16", **options
    ).output
    # A CPU may have no bfloat16 units. Its rows of the built-in text still outrun every window.
    short = {"context": 128, "samples": 4} if device == "cpu" else {}
    result = kvcalib.verify(output, device=device, **short, **WAIVED)
    assert result.ok and result.subject.dtype == "bfloat16", result.findings
    assert 0 <= result.quality.kl_floor < result.quality.max_kl
    assert result.quality.kernel == {"cpu": "reference", "cuda": "triton"}[device]
    exact = kvcalib.calibrate(source, tmp_path / "b", device="cpu", **options)
    ours, theirs = recorded_layers(output), recorded_layers(exact.output)
    for layer in FAMILIES[name].layers:
        for key in ("q_amax", "k_amax", "v_amax"):
            assert ours[layer][key] == pytest.approx(theirs[layer][key], rel=0.1)


@pytest.fixture(scope="module")
def vllm_reports(case):
    loader_command()
    multimodal = builds_multimodal()
    names = [name for name, family in FAMILIES.items() if multimodal or not family.wrapper]
    reports = vllm_load([case(name).result.output for name in names], "fp8")
    return dict(zip(names, reports, strict=True))


@each_family
def test_vllm_holds_the_written_scales_or_verify_says_why_not(name, case, vllm_reports):
    if name not in vllm_reports:
        pytest.skip("vLLM needs torchvision to build multimodal models")
    report, output = vllm_reports[name], case(name).result.output
    assert report["loaded"], report["error"]
    held, written = loaded_scales(report), recorded_layers(output)
    verdict = kvcalib.verify(output, static=True)
    assert ("scales-ignored" in all_codes(verdict)) == (name in DEAF_IN_VLLM)
    assert tuple(held) == FAMILIES[name].layers
    for predicted in verdict.engines["vllm"].layers:
        for kind in "kvq":
            key, layer = f"{kind}_scale", predicted.layer
            assert held[layer][key] == pytest.approx(predicted.of(kind), rel=1e-6)
            if kind != "q":
                due = [1.0] if name in DEAF_IN_VLLM else written[layer][key]
                assert held[layer][key] == pytest.approx(due, rel=2**-8)


@each_family
def test_scales_take_the_published_names_of_text_attention_alone(name, case):
    """Among others: the multimodal prefix, layers without a cache, and GPT-2."""
    family, run = FAMILIES[name], case(name)
    scales, recorded = stored_scales(run.result.output), recorded_layers(run.result.output)
    weights = load_file(run.source / WEIGHTS)
    assert len(scales) == 2 * len(family.layers)
    for layer in family.layers:
        module = family.module.format(layer) + "."
        assert any(weight.startswith(module) for weight in weights)
        own = {key[-7:]: value for key, value in scales.items() if key.startswith(module)}
        due = {f"{kind}_scale": 2 * recorded[layer][f"{kind}_amax"] / 448 for kind in "kv"}
        assert own == pytest.approx(due, rel=1e-6)


def calibrate_with_draft(run, draft, projection, data, tmp_path):
    """The draft is a copy of layer 2, with a projection that only drafts have."""
    source = shutil.copytree(run.source, tmp_path / "source")

    def add_draft(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.2.")]:
            tensors[name.replace("model.layers.2.", draft)] = tensors[name].clone()
        tensors[projection] = torch.ones(128, 256)

    edit_tensors(source / WEIGHTS, add_draft)
    return calibrate(source, tmp_path / "output", data)


def test_a_draft_layer_gets_no_scales_and_is_reported(case, data, tmp_path):
    run = case("qwen3_next")
    result = calibrate_with_draft(run, "mtp.layers.0.", "mtp.fc.weight", data, tmp_path)
    assert result.ok, result.findings
    assert stored_scales(result.output) == stored_scales(run.result.output)
    assert len([finding for finding in result.findings if "mtp.layers.0" in finding.message]) == 1


def test_a_draft_layer_numbered_after_the_last_is_left_out(case, data, tmp_path):
    run, draft = case("deepseek_v3"), "model.layers.3."
    result = calibrate_with_draft(run, draft, f"{draft}eh_proj.weight", data, tmp_path)
    assert stored_scales(result.output) == stored_scales(run.result.output)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.kv_sharing])
def test_a_layer_that_reads_another_cache_gets_its_scales(name, case, data, tmp_path):
    """Published checkpoints keep K and V weights in those layers, which nothing uses."""
    family, run = FAMILIES[name], case(name)
    source = shutil.copytree(run.source, tmp_path / "source")

    def add_idle_weights(tensors):
        for layer, donor in family.kv_sharing.items():
            for leaf in ("k_proj.weight", "v_proj.weight", "k_norm.weight"):
                idle = 50 * tensors[f"{family.module.format(donor)}.{leaf}"]
                tensors[f"{family.module.format(layer)}.{leaf}"] = idle

    edit_tensors(source / WEIGHTS, add_idle_weights)
    result = calibrate(source, tmp_path / "output", data)
    assert stored_scales(result.output) == stored_scales(run.result.output)
    used = {layer.layer: layer for layer in result.engines["vllm"].layers}
    assert used[0].k_scale != used[1].k_scale
    for layer, donor in family.kv_sharing.items():
        assert used[layer].k_scale == used[donor].k_scale
        assert used[layer].v_scale == used[donor].v_scale


def test_mla_is_measured_on_its_latent_not_on_the_expanded_keys(case, data, tmp_path):
    run = case("deepseek_v3")
    source = shutil.copytree(run.source, tmp_path / "source")

    def widen_latent(tensors):  # leaves the expanded K and V, and so the logits, as they were
        tensors["model.layers.1.self_attn.kv_a_layernorm.weight"] *= 16
        tensors["model.layers.1.self_attn.kv_b_proj.weight"] /= 16

    edit_tensors(source / WEIGHTS, widen_latent)
    logits, amax = stock_run(load_stock(source))
    torch.testing.assert_close(logits, run.logits)
    seen = recorded_layers(calibrate(source, tmp_path / "output", data).output)[1]
    assert seen["k_amax"] == pytest.approx(max(amax[1]["k"], amax[1]["v"]), rel=1e-4)
    assert seen["k_amax"] > 10 * recorded_layers(run.result.output)[1]["k_amax"]
    assert seen["k_scale"] == seen["v_scale"]


def test_a_multimodal_config_may_leave_sizes_to_the_defaults(tmp_path):
    """As Gemma 3's published configs do."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    source = save_family(tmp_path, FAMILIES["gemma3_multimodal"], **sizes)
    expected = stock_logits(load_stock(source))
    edit_json(source / "config.json", lambda config: list(map(config["text_config"].pop, sizes)))
    torch.testing.assert_close(runner_logits(source), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("depth", [3, 12])
def test_at_most_two_layers_are_resident(depth, data, tmp_path):
    """Every tensor that is read or installed is followed until its memory is freed."""
    source = save_family(tmp_path / "source", FAMILIES["mixtral"], num_hidden_layers=depth)
    followed, resident, read = [], [], WeightLoader.read

    def follow(weights, tensors):
        named = [*tensors.items(), *weights.model.named_parameters()]
        for name, tensor in named:
            if ".layers." in name and not tensor.is_meta:
                followed.append((name.split(".")[2], StorageWeakRef(tensor.untyped_storage())))
        resident.append(len({layer for layer, storage in followed if not storage.expired()}))
        return tensors

    with mock.patch.object(WeightLoader, "read", lambda self, part: follow(self, read(self, part))):
        options = QUICK | {"data": data, "samples": 3, "context": 128}
        result = kvcalib.calibrate(source, tmp_path / "output", **options)
    assert result.quality is not None
    assert len({layer for layer, _ in followed}) == depth
    assert max(resident) <= 2
    assert all(storage.expired() for _, storage in followed)


def test_building_a_runner_reads_no_weight(case):
    checkpoint = open_checkpoint(case("llama4_multimodal").source)
    runner = Runner(checkpoint, choose_compute(checkpoint, "cpu", "auto"), False)
    assert all(parameter.is_meta for parameter in runner.model.parameters())


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3_multimodal", "gpt2_bare"])
def test_nothing_prints_and_no_setting_stays_changed(name, case, tmp_path, capfd):
    def settings():
        return (
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            logging.getLogger().level,
            list(warnings.filters),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.is_grad_enabled(),
            torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(),
        )

    source, data = case(name).source, tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in ("One row.", "Another.")))
    capfd.readouterr()
    logged = mock.Mock(spec=logging.Handler, level=0)
    with (
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(logging.getLogger("transformers"), "handlers", [logged]),
    ):
        before = settings()
        kvcalib.calibrate(source, tmp_path / "output", data=data, samples=1, **QUICK)
        assert settings() == before
    assert (*capfd.readouterr(), warned, logged.handle.mock_calls) == ("", "", [], [])


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.wrapper])
def test_a_vision_tower_is_never_loaded(name, case):
    source, loaded, read = case(name).source, set(), WeightLoader.read
    with mock.patch.object(
        WeightLoader, "read", lambda self, part: loaded.update(part) or read(self, part)
    ):
        runner_logits(source)
    tower = {key for key in load_file(source / WEIGHTS) if "vision" in key or "visual" in key}
    assert tower and loaded and not tower & loaded


def test_rope_that_switches_with_length_follows_a_batchs_longest_row(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 18}
    rope |= {"short_factor": [1.0] * 64, "long_factor": [8.0] * 64, "factor": 4.0}
    source = save_family(tmp_path, FAMILIES["llama3"], rope_parameters=rope)
    long, model = list(range(20)), load_stock(source)
    short = runner_logits(source, [long, long[:17]])[20:]
    with torch.no_grad():
        in_long, alone = (model(torch.tensor([row])).logits[0, :17] for row in (long, long[:17]))
    torch.testing.assert_close(short, in_long, atol=5e-5, rtol=0)
    assert (short - alone).abs().max() > 1e-2
