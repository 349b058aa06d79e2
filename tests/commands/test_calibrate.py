import gc
import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import kvcalib
from kvcalib.commands.recipe import shipped_recipes
from kvcalib.errors import ActivationError, DeviceError, OptionError, OutputError
from kvcalib.runtime import forward, offload
from kvcalib.runtime.job import Job
from testkit.models.tiny import save_model
from tests.checkpoint.folders import contents
from tests.support.runs import (
    SHORT,
    calibrated,
    codes,
    finding,
    scale_weights,
    write_rows,
    written_scales,
)

RANDOM = {"allow": "nonsense-model"}  # no model here predicts text


def assert_same_scales(one, other, rel=1e-5):
    assert one.keys() == other.keys()
    for name in one:
        assert one[name] == pytest.approx(other[name], rel=rel), name


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "gpt2"])
def test_the_main_job(tmp_path, device, model_type):
    model, events = save_model(tmp_path / "model", model_type), []
    result = kvcalib.calibrate(
        model, tmp_path / "out", device=device, progress=events.append, **SHORT | RANDOM
    )
    assert (
        result.ok and codes(result, "doubt") == {"nonsense-model"} and not codes(result, "warning")
    )
    assert result.quality.kernel == {"cpu": "reference", "cuda": "triton"}[device]
    assert 0 < result.quality.kl < 0.005
    assert result.quality.kl_decode == pytest.approx(result.quality.kl, rel=0.2, abs=5e-5)
    written = written_scales(tmp_path / "out")
    assert len(written) == 6
    engine = result.engines["vllm"]
    assert engine.kv_cache_dtype == "fp8_e4m3"
    used = [list(layer.of(kind)) for layer in engine.layers for kind in "qkv"]
    assert sorted(used) == sorted(written.values())
    steps = [event for event in events if isinstance(event, kvcalib.Step)]
    assert {step.stage for step in steps if step.done == step.total} == {"Calibrating", "Verifying"}
    assert any(
        "built-in corpus" in event.text for event in events if isinstance(event, kvcalib.Note)
    )


def test_amax_scales_and_their_record(tiny_llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [30, 20])
    out = calibrated(tiny_llama, tmp_path / "out", data=data, headroom=3)
    text = (out / "kvcalib.json").read_text()
    record, scales = json.loads(text), written_scales(out)
    assert str(tmp_path) not in text and str(tiny_llama) not in text
    assert (record["tokens"]["rows"], record["tokens"]["count"]) == (2, 50)
    for layer in record["layers"]:
        for kind in "qkv":
            name = f"model.layers.{layer['layer']}.self_attn.{kind}_scale"
            assert scales[name] == [pytest.approx(3 * layer[f"{kind}_amax"] / 448)]


def test_ragged_rows_give_the_scales_of_one_row_at_a_time(tiny_llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [90, 89, 80, 75, 33, 30, 2, 1])
    together = written_scales(calibrated(tiny_llama, tmp_path / "all", data=data, samples=8))
    alone = []
    for number, line in enumerate(data.read_text().splitlines()):
        data.write_text(line)
        alone.append(written_scales(calibrated(tiny_llama, tmp_path / str(number), data=data)))
    assert_same_scales(together, {name: max(one[name] for one in alone) for name in together})


def test_padding_never_counts(tiny_llama, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [10, 8])
    expected = written_scales(calibrated(tiny_llama, tmp_path / "plain", data=data))
    enter = forward.OuterModel.enter
    weight = load_file(tiny_llama / "model.safetensors")["model.layers.0.self_attn.v_proj.weight"]
    padded = []

    def loud_padding(outer, ids, *positions):
        hidden, calls = enter(outer, ids, *positions)
        if ids.shape == (2, 10):
            hidden[1, 8:] = weight[0]  # the direction that drives the first V channel hardest
            padded.append(ids)
        return hidden, calls

    monkeypatch.setattr(forward.OuterModel, "enter", loud_padding)
    assert_same_scales(
        written_scales(calibrated(tiny_llama, tmp_path / "loud", data=data)), expected
    )
    assert padded


@pytest.mark.slow
@pytest.mark.parametrize("method", ["amax", "search"])
def test_an_all_zero_v_gets_a_usable_scale(tmp_path, method):
    model = scale_weights(save_model(tmp_path / "model"), {"1.self_attn.v_proj.weight": 0})
    result = kvcalib.calibrate(model, tmp_path / "out", method=method, **SHORT | RANDOM)
    assert result.ok
    assert all(0 < scale < math.inf for (scale,) in written_scales(tmp_path / "out").values())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_activation_stops_the_run_and_names_the_layer(tmp_path, device, value):
    model = scale_weights(save_model(tmp_path / "model"), {"1.self_attn.k_proj.weight": value})
    with pytest.raises(ActivationError, match="K in layer 1") as caught:
        calibrated(model, tmp_path / "out", method="search", device=device)
    assert caught.value.finding.code == "non-finite-activation"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failed_check_keeps_the_output(tmp_path):
    model = scale_weights(save_model(tmp_path / "model"), {"lm_head.weight": 200})
    result = kvcalib.calibrate(model, tmp_path / "out", **SHORT)
    assert not result.ok and "high-kl" in codes(result)
    assert kvcalib.verify(tmp_path / "out", static=True).ok
    assert json.loads((tmp_path / "out/kvcalib.json").read_text())["verdict"]["ok"] is False
    assert "FAILED" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_failed_check_replaces_nothing(sound, tiny_llama, tmp_path, monkeypatch, in_place):
    output = shutil.copytree(sound, tmp_path / "out")
    before, paths = contents(tmp_path), (output,) if in_place else (tiny_llama, output)
    options = SHORT | {"in_place": in_place, "force": True, "method": "amax", "headroom": 8}
    result = kvcalib.calibrate(*paths, max_kl=1e-9, **options)
    assert not result.ok and result.output is None and contents(tmp_path) == before
    assert f"{output} is as it was" in finding(result, "weight-files").message
    assert str(output) in result.engines["vllm"].serve_command
    assert "kvcalib-stage" not in json.dumps(result.to_json())
    with monkeypatch.context() as patch, pytest.raises(DeviceError) as caught:
        patch.setattr("kvcalib.attention.paged_attention", None)
        kvcalib.calibrate(*paths, **options)
    assert "is as it was" in caught.value.fix and contents(tmp_path) == before
    # So little text leaves a doubt, which is no failure.
    result = kvcalib.calibrate(*paths, **options)
    assert result.output == output and written_scales(output) != written_scales(sound)


def test_a_check_that_cannot_run_says_that_the_output_is_there(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcalib.attention.paged_attention", None)
    with pytest.raises(DeviceError) as caught:
        kvcalib.calibrate(tiny_llama, tmp_path / "out", **SHORT)
    assert "was written, but not measured" in caught.value.fix
    assert kvcalib.verify(tmp_path / "out", static=True).ok


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_every_shipped_recipe_runs(tiny_llama, tmp_path, recipe):
    result = kvcalib.calibrate(
        tiny_llama, tmp_path / "out", recipe=recipe, samples=2, max_length=32, **RANDOM
    )
    assert result.ok and result.quality is not None
    assert list(result.engines) == ["vllm", "sglang"][: 1 + (recipe == "portable")]
    assert len(result.engines["vllm"].layers[0].k_scale) == (2 if recipe == "per-head" else 1)
    assert ("aligned" in codes(result, "info")) == (recipe == "best")


def test_a_record_reproduces_its_scales_and_notices_other_tokens(tiny_llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [40] * 9)
    first = calibrated(tiny_llama, tmp_path / "first", data=data, method="search", seed=5)
    again = {"recipe": first / "kvcalib.json", "data": data, "no_verify": True, "device": "cpu"}
    assert not codes(kvcalib.calibrate(tiny_llama, tmp_path / "same", **again), "warning")
    assert written_scales(tmp_path / "same") == written_scales(first)
    write_rows(data, [40] * 9, seed=1)
    other = kvcalib.calibrate(tiny_llama, tmp_path / "other", **again)
    assert codes(other, "warning") == {"tokens-differ"}


def test_a_dry_run_gives_the_plan_and_touches_nothing(tiny_llama, tmp_path, monkeypatch):
    options = SHORT | {"copy": True, "method": "amax", "no_verify": True}
    with monkeypatch.context() as patch:
        patch.setattr(Job, "forward", lambda *_, **__: pytest.fail("the model ran"))
        result = kvcalib.calibrate(tiny_llama, tmp_path / "new" / "out", dry_run=True, **options)
    assert result.ok and not list(tmp_path.iterdir())
    real = kvcalib.calibrate(tiny_llama, tmp_path / "new" / "out", **options)
    assert result.engines["vllm"].serve_command == real.engines["vllm"].serve_command
    assert (result.plan.format, result.plan.tokens) == ("compressed-tensors", 4 * 96)
    assert set(result.plan.tensor_names) < written_scales(real.output).keys()
    size = sum(file.stat().st_size for file in real.output.iterdir())
    assert result.plan.bytes_to_write == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"engine": "tgi"}, OptionError),
        ({"headroom": 0.5}, OptionError),
        ({"method": "amax", "align": True}, OptionError),
        ({"max_length": 513}, OptionError),
        ({"device": "tpu"}, OptionError),
        ({"device": "cuda:99"}, DeviceError),
        ({"in_place": True}, OptionError),
        ({"data": "absent.jsonl"}, kvcalib.errors.DataError),
        ({"report": "report.txt"}, (OptionError, OutputError)),
        ({"granularity": "head", "engine": "sglang"}, kvcalib.errors.UnsupportedError),
    ],
    ids=str,
)
def test_what_can_fail_early_does(tiny_llama, tmp_path, monkeypatch, options, error):
    monkeypatch.setattr(Job, "forward", lambda *_, **__: pytest.fail("the model ran"))
    with pytest.raises(error):
        kvcalib.calibrate(tiny_llama, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_in_place_from_inside_the_folder(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny_llama, tmp_path / "model"))
    result = kvcalib.calibrate(".", in_place=True, **SHORT | RANDOM)
    assert result.ok and result.quality is not None
    assert len(written_scales(tmp_path / "model")) == 6


def test_the_library_prints_nothing_and_leaves_no_setting_changed(tiny_llama, tmp_path, capfd):
    def settings():
        flags = (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads())
        return (
            *flags,
            torch.get_rng_state().tolist(),
            gc.isenabled(),
            transformers.logging.get_verbosity(),
        )

    capfd.readouterr()
    before = settings()
    kvcalib.calibrate(tiny_llama, tmp_path / "out", align=True, samples=2, max_length=32)
    assert settings() == before
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize("host_bytes", [10**9, 0], ids=["host", "disk"])
def test_spilled_hidden_states_give_the_same_scales(
    tiny_llama, tmp_path, device, monkeypatch, host_bytes
):
    expected = written_scales(calibrated(tiny_llama, tmp_path / "kept", device=device))
    mapped, on_disk = [], offload._on_disk
    monkeypatch.setattr(offload, "_on_disk", lambda x: mapped.append(x) or on_disk(x))
    monkeypatch.setattr(forward, "offload_budget", lambda *_: offload.OffloadBudget(0, host_bytes))
    assert written_scales(calibrated(tiny_llama, tmp_path / "spilled", device=device)) == expected
    assert bool(mapped) == (host_bytes == 0)


@pytest.mark.parametrize("most_tokens", [600, 0])
def test_running_out_of_memory_lowers_the_batch_or_advises(
    tiny_llama, tmp_path, monkeypatch, most_tokens
):
    expected = written_scales(calibrated(tiny_llama, tmp_path / "roomy", samples=12))
    call = forward.LayerCall.__call__

    def cramped(self, layer, before):
        if before[0].shape[:2].numel() > most_tokens:
            raise torch.OutOfMemoryError("out of memory")
        return call(self, layer, before)

    monkeypatch.setattr(forward.LayerCall, "__call__", cramped)
    if most_tokens:
        assert_same_scales(
            written_scales(calibrated(tiny_llama, tmp_path / "out", samples=12)), expected
        )
    else:
        with pytest.raises(DeviceError, match="Out of memory") as caught:
            calibrated(tiny_llama, tmp_path / "out")
        assert "--max-length" in caught.value.fix and caught.value.code == "device-failure"
