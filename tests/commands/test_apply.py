import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.commands.apply import apply
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.errors import CheckpointError, OptionError, OutputError, UnsupportedError
from kvcalib.findings import Code, passes
from testkit.engines.vllm_cases import TEXT, Case, build, loaded_scales
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.checkpoint.folders import contents
from tests.oracles.vllm import builds_multimodal, loader_command, vllm_load
from tests.support import runs
from tests.support.fixtures import FIXTURES

REPAIRABLE = [
    Case(form="none"),
    Case(name="legacy"),
    Case(name="output"),
    Case(fault="unlisted"),
    Case(fault="stray-layer"),
    Case(fault="asymmetric"),
    Case(fault="groups-null"),
    Case(fault="ignore-null"),
    Case(fault="consolidated"),
    Case(form="ct-head", fault="no-groups"),
    Case(form="modelopt-conflict"),
    Case(form="modelopt-unnamed"),
    Case(form="modelopt-side-unsigned"),
    Case(form="modelopt-kv-only", name="projection"),
    Case(form="mixed-side-key"),
    Case(form="mixed-flat-key"),
    Case("gpt2"),
    Case("gemma3n", fault="own-scales"),
]


def read_json(file):
    return json.loads(file.read_text())


def is_sound(folder):
    return passes(static_check(open_checkpoint(folder), ["vllm"], Launch()).findings)


@pytest.mark.parametrize("case", REPAIRABLE, ids=str)
def test_repairs(tmp_path, case):
    sound = build(case, tmp_path / "broken")
    assert not is_sound(tmp_path / "broken")
    result = apply(tmp_path / "broken", tmp_path / "broken", tmp_path / "out", engine="vllm")
    assert result.ok and result.output == tmp_path / "out" and is_sound(result.output)
    for used in result.engines["vllm"].layers:
        meant = sound[f"{ck.FAMILIES[case.family].module.format(used.layer)}.k_scale"]
        assert used.k_scale == pytest.approx(meant, rel=2**-8)


@pytest.mark.slow
def test_the_real_loader_holds_what_apply_reports(tmp_path):
    loader_command()
    pairs = [((FIXTURES / "checkpoints/modelopt-kv-only"),) * 2]
    peers = sorted((FIXTURES / "checkpoints").iterdir())
    pairs += [((FIXTURES / "checkpoints/llmc-kv-tensor"), model) for model in peers]
    families = ck.FAMILIES if builds_multimodal() else TEXT
    unquantised = [Case(family, "none") for family in families if family != "llama"]
    for case in [*REPAIRABLE, *unquantised, Case(form="fp8"), Case(form="quark")]:
        build(case, tmp_path / str(case))
        pairs.append((tmp_path / str(case),) * 2)
    results = [apply(*pair, tmp_path / f"out{i}") for i, pair in enumerate(pairs)]
    broken, *reports = vllm_load([pairs[0][0], *(result.output for result in results)], "fp8")
    assert not broken["loaded"]
    for pair, result, report in zip(pairs, results, reports, strict=True):
        assert not runs.codes(result) and report["loaded"], (pair, report["error"])
        assert loaded_scales(report) == {
            used.layer: {f"{kind}_scale": list(used.of(kind)) for kind in "kvq"}
            for used in result.engines["vllm"].layers
        }
        ignored = result.engines["vllm"].scale_route == "ignored"
        assert all((layer["k_scale"] == [1.0]) == ignored for layer in report["layers"].values())


def test_modelopts_kv_only_export_becomes_compressed_tensors(tmp_path):
    source = FIXTURES / "checkpoints/modelopt-kv-only"
    assert not is_sound(source)
    result = apply(source, source, tmp_path / "out")
    assert result.ok and "--kv-cache-dtype" not in result.engines["vllm"].serve_command
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    old = load_file(source / "model.safetensors")["model.layers.1.self_attn.v_proj.v_scale"]
    assert (
        ck.read_tensors(tmp_path / "out")["model.layers.1.self_attn.v_scale"].item() == old.item()
    )


@pytest.mark.parametrize("name", ["llmc-fp8-weights", "llmc-w4a16-weights", "modelopt-fp8-kv"])
def test_every_weight_byte_and_config_key_stays(tmp_path, name):
    model = FIXTURES / f"checkpoints/{name}"
    assert apply((FIXTURES / "checkpoints/llmc-kv-tensor"), model, tmp_path / "out").ok
    before, after = load_file(model / "model.safetensors"), ck.read_tensors(tmp_path / "out")
    for key, tensor in before.items():
        if not key.endswith((".k_scale", ".v_scale")):
            assert torch.equal(*(t.flatten().view(torch.uint8) for t in (tensor, after[key])))
    configs = [read_json(folder / "config.json") for folder in (model, tmp_path / "out")]
    for config in configs:
        del config["quantization_config"]["kv_cache_scheme"]
    assert configs[0] == configs[1]
    assert not any(key.endswith("q_scale") for key in after)  # the source has none


def test_per_head_scales_carry_over_with_the_same_effect(tmp_path):
    source = FIXTURES / "checkpoints/llmc-qkv-head"
    result = apply(source, (FIXTURES / "checkpoints/base"), tmp_path / "out")
    expected = static_check(open_checkpoint(source), ["vllm"], Launch()).predictions["vllm"].layers
    assert result.ok and result.engines["vllm"].layers == expected


def test_in_place(tmp_path):
    folder = tmp_path / "model"
    build(Case(form="none", name="projection"), folder)
    (folder / "notes.bin").write_text("mine")
    assert apply(folder, folder, in_place=True).ok and is_sound(folder)
    assert (folder / "notes.bin").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_calibration_record_survives_any_number_of_copies(tmp_path):
    source = ck.make_checkpoint(tmp_path / "source")
    calibration = {"command": "calibrate", "recipe": {"method": "amax"}}
    ck.write_json(source / "kvcalib.json", calibration)
    apply(source, ck.base_model("llama"), tmp_path / "first")
    apply(tmp_path / "first", ck.base_model("llama"), tmp_path / "second")
    record = read_json(tmp_path / "second/kvcalib.json")
    assert (record["command"], record["calibration"]) == ("apply", calibration)
    assert record["scales_from"]["model"] == "first" and str(tmp_path) not in json.dumps(record)


@pytest.mark.parametrize(
    "change",
    [{"num_hidden_layers": 3}, {"num_key_value_heads": 4}, {"head_dim": 64}, {"hidden_size": 64}],
    ids=str,
)
def test_a_source_of_another_shape_is_refused(tmp_path, change):
    source, model = ck.make_checkpoint(tmp_path / "a"), save_model(tmp_path / "b", **change)
    with pytest.raises(CheckpointError, match="differ in shape"):
        apply(source, model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_source_of_another_family_is_a_warning(tmp_path):
    result = apply(ck.make_checkpoint(tmp_path / "a"), ck.base_model("qwen3"), tmp_path / "out")
    assert [f.code for f in result.findings if f.severity != "info"] == ["other-model-type"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case(fault="no-scales"), r"no k_scale in layer\(s\) 0-1"),
        (Case(fault="no-v"), r"no v_scale in layer\(s\) 1"),
        (Case(fault="k=nan"), "layer 1: k_scale is nan"),
        (Case(fault="q=negative"), "q_scale is -0.5"),
        (Case(fault="alias-unequal"), "disagree"),
        (Case(form="ct-head", fault="long"), "has 4 values"),
        (Case(fault="int8"), "another format"),
    ],
    ids=str,
)
def test_a_source_with_unsound_scales_is_refused(tmp_path, case, words):
    build(case, tmp_path / "source")
    with pytest.raises(CheckpointError, match=words):
        apply(tmp_path / "source", ck.base_model("llama"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_fault_of_the_weights_is_not_papered_over(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "model", form="fp8")
    edit_json(folder / "config.json", lambda c: c["quantization_config"].pop("ignored_layers"))
    with pytest.raises(UnsupportedError, match="not fp8"):
        apply(folder, folder, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flag"), [("llama", "fit"), ("qwen3", "align"), ("phi3", "align")]
)
def test_edited_q_and_k_are_known_without_a_record(tmp_path, quick_fit, kept_edits, family, flag):
    original, resaved = save_model(tmp_path / "original", family), tmp_path / "resaved"
    options = {"method": "search", "samples": 2, flag: True}
    edited = runs.calibrated(original, tmp_path / "edited", **options)
    transformers.AutoModelForCausalLM.from_pretrained(edited, dtype="auto").save_pretrained(resaved)
    assert not (resaved / "kvcalib.json").exists()
    converted = shutil.copytree(resaved, tmp_path / "converted")
    edit_json(resaved / "config.json", lambda config: config.pop("kvcalib_edits"))  # as 0.1.0's
    output = apply(edited, resaved, tmp_path / "out").output
    assert runs.written_scales(output) == runs.written_scales(edited)
    assert read_json(output / "kvcalib.json")["alignments"]
    plain = runs.calibrated(original, tmp_path / "plain")
    for source, model in ((resaved, original), (plain, resaved), (edited, original)):
        with pytest.raises(CheckpointError, match="Q and K weights differ"):
            apply(source, model, tmp_path / "refused")
    # Once every weight has changed, only the config tells.
    runs.scale_weights(converted, {".weight": 1.02})
    assert apply(edited, converted, tmp_path / "onto-converted", allow="fit-unproven").ok
    with pytest.raises(CheckpointError, match="Q and K weights differ"):
        apply(converted, original, tmp_path / "refused")


def test_scales_still_move_to_a_fine_tune(sound, tiny_llama, tmp_path):
    tuned = shutil.copytree(tiny_llama, tmp_path / "tuned")
    runs.scale_weights(tuned, {"q_proj.weight": 1.1, "v_proj.weight": 1.1})
    assert apply(sound, tuned, tmp_path / "out").ok


def test_a_failed_check_replaces_nothing_and_marks_a_new_output(sound, tmp_path, monkeypatch):
    planted = [Code.LOAD_FAILURE.finding("Planted.")]
    monkeypatch.setattr("kvcalib.commands.apply._transfer_caveats", lambda *_: planted)
    taken = shutil.copytree(sound, tmp_path / "taken")
    before = contents(tmp_path)
    for result in (apply(sound, sound, taken, force=True), apply(sound, taken, in_place=True)):
        assert not result.ok and result.output is None and contents(tmp_path) == before
    output = apply(sound, sound, tmp_path / "new").output
    assert read_json(output / "kvcalib.json")["verdict"]["ok"] is False
    assert "FAILED" in (output / "README.md").read_text()


def test_destinations_and_engines_are_checked(tmp_path):
    source = ck.make_checkpoint(tmp_path / "source")
    taken = shutil.copytree(source, tmp_path / "taken")
    with pytest.raises(OutputError):
        apply(source, source, taken)
    assert apply(source, source, taken, force=True, copy=True).ok
    assert (taken / ck.WEIGHTS).stat().st_nlink == 1
    for options in ({}, {"output": tmp_path / "out", "engine": "tgi"}):
        with pytest.raises(OptionError):
            apply(source, source, **options)
