"""What a fingerprint tells apart, what a record vouches for, and when it is stale."""

import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kvcalib
from kvcalib.checkpoint import fingerprint
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.files import Folder
from kvcalib.checkpoint.record import read_record, vouched_scales, weights_fingerprint
from kvcalib.errors import CheckpointError
from kvcalib.scales import LayerScales
from testkit.models.hollow import write_hollow_checkpoint
from testkit.models.tiny import edit_json, edit_tensors, save_model
from tests.checkpoint.folders import CONFIG, FIRST, calibrated, save, scales
from tests.support import runs
from tests.support.fixtures import FIXTURES

PEERS = FIXTURES / "checkpoints"
VERDICT = {"ok": True, "confirmed": True}


def fingerprint_of(folder):
    return weights_fingerprint(open_checkpoint(folder))


def vouched(folder):
    return vouched_scales(open_checkpoint(folder))


def record_of(folder):
    return read_record(open_checkpoint(folder))


def large_weights(projections=("q_proj", "k_proj", "v_proj", "o_proj"), rows=64):
    """Each tensor is several times the size of a sample."""
    parts = [*(f"self_attn.{name}" for name in projections), "mlp.up_proj"]
    names = [f"model.layers.{layer}.{part}.weight" for layer in (0, 1) for part in parts]
    values = np.random.default_rng(0).normal(size=(len(names), rows, 256)).astype(np.float32)
    return dict(zip(names, values, strict=True))


def saved(folder, tensors):
    return fingerprint_of(save(folder, {"model.safetensors": tensors}, index=False))


def placeholders(folder, engine="vllm"):
    result = kvcalib.verify(folder, static=True, strict=True, engine=engine)
    layers = runs.layers_with(result, "placeholder-scales")
    assert result.ok == (not layers)
    return layers


def with_other_weights(folder, copy):
    shutil.copytree(folder, copy)
    (shard,) = set(copy.glob("*.safetensors")) - {copy / runs.SCALE_SHARD}
    edit_tensors(shard, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].mul_(2))
    return copy


@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_ignores_sharding_file_names_and_scales(tmp_path, seed):
    draw, tensors, shards = random.Random(seed), large_weights(), {}
    for name, tensor in (tensors | scales(draw.random())).items():
        shards.setdefault(f"part{draw.randrange(4)}.safetensors", {})[name] = tensor
    config = CONFIG | {"quantization_config": {"kv_cache_quant_algo": "FP8"}}
    assert fingerprint_of(save(tmp_path / "a", shards, config)) == saved(tmp_path / "b", tensors)


def test_a_fingerprint_sees_a_low_rank_update_of_any_one_matrix(tmp_path):
    tensors, draw = large_weights(), np.random.default_rng(1)
    update = 1e-4 * np.outer(draw.normal(size=64), draw.normal(size=256)).astype(np.float32)
    edits = [{}, *({name: tensor + update} for name, tensor in tensors.items())]
    assert len({saved(tmp_path / str(n), tensors | e) for n, e in enumerate(edits)}) == len(edits)


@pytest.mark.parametrize(
    ("name", "heads"), [("qkv_proj", "qqqqkkvv"), ("query_key_value", "qqkvqqkv")]
)
def test_a_fingerprint_sees_each_part_of_a_fused_projection(tmp_path, name, heads):
    tensors, seen = large_weights([name], rows=8 * 64), set()
    key = f"model.layers.1.self_attn.{name}.weight"
    for kind in "qkv-":
        factors = np.repeat([2 if head == kind else 1 for head in heads], 64).astype(np.float32)
        seen.add(saved(tmp_path / kind, tensors | {key: tensors[key] * factors[:, None]}))
    assert len(seen) == 4


def test_a_fingerprint_agrees_with_peers_on_whose_weights_are_the_same():
    found = {folder.name: fingerprint_of(folder) for folder in PEERS.iterdir() if folder.is_dir()}
    assert found["base"] == found["llmc-kv-tensor"] == found["llmc-kv-head"]
    quantised = ("base", "llmc-fp8-weights", "llmc-w4a16-weights", "modelopt-fp8-kv")
    assert len({found[name] for name in quantised}) == len(quantised)


def test_a_fingerprint_is_the_same_in_every_release(tmp_path):
    """Records that are already written depend on it."""
    names = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.up_proj")
    ramp = np.arange(2**15, dtype=np.float32).reshape(128, 256)
    tensors = {f"model.layers.0.{name}.weight": ramp + n for n, name in enumerate(names)}
    assert saved(tmp_path / "model", tensors)[:16] == "8acc840b549fbf61"


def test_a_fingerprint_reads_a_bounded_sample_and_needs_no_numpy(tmp_path, monkeypatch):
    write_hollow_checkpoint(tmp_path, layers=200, experts=4)
    checkpoint, reads, read = open_checkpoint(tmp_path), [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *call: reads.append(call) or read(*call))
    digest = weights_fingerprint(checkpoint)
    assert weights_fingerprint(checkpoint) == digest
    assert len(reads) == (
        fingerprint.ATTENTION_SAMPLES + fingerprint.SPREAD_SAMPLES + fingerprint.OTHER_SAMPLES
    )
    script = (
        "import sys; from kvcalib.checkpoint import contents, record;"
        "print(record.weights_fingerprint(contents.open_checkpoint('.')), 'numpy' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == [digest, "False"]


def test_a_record_vouches_for_the_scales_that_were_written(sound, tiny_llama):
    assert record_of(sound)["weights_fingerprint"] == fingerprint_of(tiny_llama)
    verdict = record_of(sound)["verdict"]
    assert verdict["ok"] and verdict["engines"]["vllm"]["quality"] is None  # nothing was measured
    assert verdict["subject"]["weights_fingerprint"] == fingerprint_of(sound)
    written = open_checkpoint(sound).scales
    assert written and all(vouched(sound)[s.layer].of(s.role) == s.values for s in written)


def test_an_aligned_output_vouches_for_its_own_weights(tiny_llama, tmp_path):
    output = runs.calibrated(tiny_llama, tmp_path / "out", method="search", align=True, samples=2)
    assert record_of(output)["weights_fingerprint"] == fingerprint_of(output)
    assert vouched(output) and fingerprint_of(output) != fingerprint_of(tiny_llama)


def test_apply_vouches_for_nothing_that_kvcalib_did_not_measure(tmp_path):
    foreign = calibrated(tmp_path / "foreign")
    for _ in range(2):
        kvcalib.apply(foreign, foreign, in_place=True)
        assert record_of(foreign) and not vouched(foreign)


def test_a_record_excuses_no_scale_of_one_that_it_did_not_measure(sound, tmp_path):
    def ones_in_layer_0(tensors):
        for name in tensors:
            if ".layers.0." in name:
                tensors[name].fill_(1.0)

    edited = shutil.copytree(sound, tmp_path / "edited")
    edit_tensors(edited / runs.SCALE_SHARD, ones_in_layer_0)
    assert placeholders(edited) == {0}
    assert placeholders(kvcalib.apply(edited, edited, tmp_path / "repaired").output) == {0}
    (edited / "kvcalib.json").unlink()
    assert placeholders(kvcalib.apply(edited, edited, tmp_path / "foreign").output) == {0}


@pytest.mark.parametrize(
    ("engine", "model_type", "v_scale"),
    [("vllm", "llama", 1.0), ("sglang", "qwen3", 0.5)],  # SGLang's file holds the larger scale
)
def test_a_measured_scale_of_one_is_excused_only_on_its_own_weights(
    tmp_path, monkeypatch, engine, model_type, v_scale
):
    def chosen(floors, mantissas):
        return LayerScales(floors.layer, v_scale=(v_scale,))

    monkeypatch.setattr("kvcalib.calibration.observe.searched_scales", chosen)
    model = save_model(tmp_path / "model", model_type)
    output = runs.calibrated(model, tmp_path / "out", method="search", engine=engine, samples=2)
    assert not placeholders(output, engine)
    assert placeholders(with_other_weights(output, tmp_path / "swapped"), engine) == {0, 1}


@pytest.mark.parametrize("spoil", [os.unlink, lambda shard: os.truncate(shard, 8)])
def test_a_shard_that_cannot_be_sampled_is_named(tmp_path, spoil):
    checkpoint = open_checkpoint(calibrated(tmp_path / "model"))
    spoil(tmp_path / "model" / FIRST)
    with pytest.raises(CheckpointError, match=FIRST):
        weights_fingerprint(checkpoint)


def test_swapped_weights_void_a_record(sound, tmp_path):
    swapped = with_other_weights(sound, tmp_path / "swapped")
    assert not vouched(swapped)
    assert not vouched(kvcalib.apply(swapped, swapped, tmp_path / "again").output)


def test_vouching_and_verdict_follow_the_weights_through_apply(sound, tiny_llama, tmp_path):
    source = shutil.copytree(sound, tmp_path / "source")
    edit_json(source / "kvcalib.json", lambda record: record["tokens"].update(unknown=["ab"]))
    edit_json(source / "kvcalib.json", lambda record: record.update(verdict=VERDICT))
    same = kvcalib.apply(source, tiny_llama, tmp_path / "same").output
    assert vouched(same) == vouched(sound) and record_of(same)["calibration"] == record_of(source)

    sibling = with_other_weights(tiny_llama, tmp_path / "sibling")
    other = kvcalib.apply(same, sibling, tmp_path / "other").output
    assert not vouched(other)
    assert record_of(other)["calibration"] == record_of(source) | {"verdict": None}
    assert record_of(same)["verdict"] is record_of(other)["verdict"] is None
    assert not vouched(with_other_weights(same, tmp_path / "swapped"))
    assert vouched(kvcalib.apply(other, tiny_llama, tmp_path / "back").output) == vouched(sound)


def test_a_record_without_a_fingerprint_vouches_for_the_weights_beside_it(sound, tmp_path):
    old = shutil.copytree(sound, tmp_path / "old")
    edit_json(old / "kvcalib.json", lambda r: (r.pop("weights_fingerprint"), r.pop("verdict")))
    repaired = kvcalib.apply(old, old, tmp_path / "repaired").output
    assert vouched(old) == vouched(repaired) == vouched(sound)
    sibling = with_other_weights(old, tmp_path / "sibling")
    assert not vouched(kvcalib.apply(old, sibling, tmp_path / "other").output)
    edit_json(repaired / "kvcalib.json", lambda record: record.pop("measured_on"))
    assert not vouched(repaired)


@pytest.mark.parametrize("value", [None, True, -1, "1", [], [[]], [0], [float("nan")], {"a": 1}])
def test_a_malformed_record_vouches_for_nothing(sound, tmp_path, value):
    folder, good = shutil.copytree(sound, tmp_path / "copy"), record_of(sound)
    first, *rest = good["layers"]
    records = [good | {key: value} for key in ("command", "layers", "weights_fingerprint")]
    records += [good | {"layers": [first | {"k_scale": value}, *rest]}]
    records += [good | {"layers": [first, first]}, {"command": "apply", "calibration": value}]
    for text in (*map(json.dumps, [*records, value]), "{"):
        (folder / "kvcalib.json").write_text(text)
        assert vouched(folder) == {}


def stale(folder):
    findings = kvcalib.verify(folder, static=True).findings
    return "".join(finding.message for finding in findings if finding.code == "stale-record")


def deep_weights(experts=0):
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + ["input_layernorm", "mlp.gate"]
    mlps = [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]
    parts += [f"{mlp}.w{n}" for mlp in mlps for n in (1, 2, 3)]
    names = [f"model.layers.{layer}.{part}" for layer in range(32) for part in parts]
    names += ["model.embed_tokens", "model.norm", "lm_head"]
    return {f"{name}.weight": np.ones((2, 2), np.float32) for name in names}


def saved_deep(folder, tensors):
    config = CONFIG | {"num_hidden_layers": 32}
    return open_checkpoint(save(folder, {"model.safetensors": tensors}, config, index=False))


@pytest.mark.parametrize("experts", [0, 16])
def test_a_fingerprint_sees_every_kind_of_tensor_in_a_deep_model(tmp_path, experts):
    tensors = deep_weights(experts)
    kinds = ["embed_tokens", "lm_head", "model.norm", "layernorm", "gate", ".w1", ".w2", ".w3"]
    kinds += [] if experts else [f"layers.{layer}.mlp.w2" for layer in range(32)]
    found = {
        weights_fingerprint(
            saved_deep(
                tmp_path / f"a{kind}", {n: t * (1 + (kind in n)) for n, t in tensors.items()}
            )
        )
        for kind in [*kinds, "nothing"]
    }
    assert len(found) == len(kinds) + 1


def test_a_deep_model_still_matches_the_fingerprint_that_an_earlier_release_stored(tmp_path):
    checkpoint = saved_deep(tmp_path / "model", deep_weights())
    stored = "3a6477ac21c511bdf6be9cbe8a5070bda86da36c786b5466afc618db91990267"  # by 5f57274
    assert weights_fingerprint(checkpoint) != stored
    for digest, is_stale in ((stored, False), (stored[::-1], True)):
        (tmp_path / "model/kvcalib.json").write_text(json.dumps({"weights_fingerprint": digest}))
        assert bool(stale(tmp_path / "model")) == is_stale


def test_a_record_about_other_weights_or_scales_is_stale(sound, tmp_path):
    assert not stale(sound)
    assert "other weights" in stale(with_other_weights(sound, tmp_path / "swapped"))
    assert "other scales" in stale(runs.rescaled(sound, tmp_path / "rescaled", 2))


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, True),
        ({"max_position_embeddings": 4096}, True),
        ({"rms_norm_eps": 0.1}, True),
        ({"max_position_embeddings": 512, "eos_token_id": [1, 2], "use_cache": False}, False),
    ],
    ids=str,
)
def test_a_record_vouches_only_for_its_config(sound, tmp_path, change, matters):
    edited = shutil.copytree(sound, tmp_path / "edited")
    edit_json(edited / "config.json", lambda config: config.update(change))
    assert ("another config" in stale(edited)) == matters
    for number, source in enumerate((sound, edited)):
        moved = kvcalib.apply(source, edited, tmp_path / str(number)).output
        assert not stale(moved) and bool(vouched(moved)) != matters
        assert bool(record_of(moved)["calibration"]["verdict"]) != matters
