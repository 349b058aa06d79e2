"""Broken checkpoints are named, limits are kept, and no weight is read."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import kvcalib
from kvcalib.checkpoint import documents, fingerprint, shards
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import CheckpointError, UnsupportedError
from testkit.models.checkpoints import INDEX, KV_ONLY, add_shard, write_json
from testkit.models.tiny import edit_json
from tests.checkpoint.folders import (
    CONFIG,
    FIRST,
    SCALES,
    SECOND,
    calibrated,
    read_raw,
    save_raw,
    save_sparse,
)

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
JSON_FILES = ["config.json", INDEX, "hf_quant_config.json", "kvcalib.json"]


@pytest.fixture
def model(tmp_path):
    return calibrated(tmp_path / "model")


def refusal(model):
    with pytest.raises((CheckpointError, UnsupportedError)) as caught:
        kvcalib.apply(model, model, model.with_name("out"))
    assert not model.with_name("out").exists() and caught.value.fix
    return str(caught.value)


@pytest.mark.parametrize(
    "file", [f"../other/{FIRST}", f"{{root}}/other/{FIRST}", "..", "", "a\0.safetensors", None, [1]]
)
def test_an_index_may_name_only_shards_beside_it(model, tmp_path, file):
    calibrated(tmp_path / "other")
    named = file.format(root=tmp_path) if isinstance(file, str) else file
    edit_json(model / INDEX, lambda index: index["weight_map"].update(extra=named))
    assert "no shard of that folder" in refusal(model)


def test_a_shard_cut_anywhere_is_named(model):
    for size in [*range((model / FIRST).stat().st_size - 1, 9, -7), *range(9, -1, -1)]:
        os.truncate(model / FIRST, size)
        assert f"{FIRST} is truncated" in refusal(model)


@pytest.mark.parametrize("file", [FIRST, *JSON_FILES])
def test_a_git_lfs_pointer_is_named(model, file):
    (model / file).write_text(POINTER)
    assert f"{file} is a Git LFS pointer" in refusal(model)


def test_a_tokenizer_that_is_a_git_lfs_pointer_is_not_passed_on(model):
    (model / "tokenizer.json").write_text(POINTER)
    assert "tokenizer.json is a Git LFS pointer" in refusal(model)


@pytest.mark.parametrize("file", JSON_FILES)
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is not valid JSON"),
        (b'{"a": 1,', "is not valid JSON"),
        (b"\xef\xbb\xbf{}", "is not valid JSON: Unexpected UTF-8 BOM"),
        (b'{"a": "\xff"}', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[]", "is not a JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "is nested more than 64"),
    ],
    ids=["empty", "cut", "bom", "latin-1", "endless", "list", "deep"],
)
def test_broken_json_is_named(model, file, data, words):
    (model / file).write_bytes(data)
    assert f"{file} {words}" in refusal(model)


@pytest.mark.parametrize("make", [lambda path: None, os.mkfifo, os.mkdir])
def test_a_missing_shard_is_named(model, make):
    (model / FIRST).unlink()
    make(model / FIRST)
    assert f"{FIRST} is missing" in refusal(model)


@pytest.mark.parametrize("file", [FIRST, "config.json", "tokenizer.json"])
def test_a_broken_link_is_named(model, file):
    (model / file).unlink()
    (model / file).symlink_to("../../blobs/abc")
    assert f"{file} is a broken link to ../../blobs/abc" in refusal(model)


def test_pickled_weights_are_never_opened(model):
    for file in (FIRST, SECOND, INDEX):
        (model / file).unlink()
    (model / "pytorch_model.bin").touch()
    assert "Pickled weights" in refusal(model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": [4, 9]}, "does not take 64 bytes"),
        ({"shape": [-4, -8]}, "not all counts"),
        ({"data_offsets": [2, 66]}, "gap or an overlap"),
        ({"data_offsets": [0, float("inf")]}, "not all counts"),
    ],
)
def test_a_header_that_the_engines_would_refuse_is_named(model, change, words):
    header, data = read_raw(model / FIRST)
    header["model.layers.0.self_attn.k_proj.weight"] |= change
    save_raw(model / FIRST, header, data)
    assert words in refusal(model)


FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("name", [*FLOATS, "int64", "int32", "int8", "uint8"])
def test_scales_of_any_dtype_read_as_in_torch(model, name):
    raw = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 4096, np.uint8))
    values = raw.view(getattr(torch, name))
    add_shard(model, SCALES, {"model.layers.0.self_attn.q_scale": values})
    (stored,) = open_checkpoint(model).shards[SCALES]
    np.testing.assert_array_equal(stored.values, values.double().numpy())


def test_limits_are_checked_before_the_bytes_are_read(model):
    """Each file is a terabyte, sparse: reading it would not end."""
    save_sparse(model / SECOND, {"model.layers.0.self_attn.k_scale": [1 << 39]})
    assert f"at most {shards.MAX_SCALE_VALUES:,} numbers" in refusal(model)
    (model / FIRST).write_bytes((1 << 39).to_bytes(8, "little"))
    os.truncate(model / FIRST, 1 << 40)
    assert f"the limit is {shards.MAX_HEADER_BYTES:,}" in refusal(model)
    os.truncate(model / INDEX, 1 << 40)
    assert f"JSON file is {documents.MAX_BYTES:,}" in refusal(model)


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"])
def test_absurd_counts_are_refused(model, key):
    edit_json(model / "config.json", lambda config: config.update({key: 10**12}))
    assert f"{key} is 1000000000000, not a count up to 10,000" in refusal(model)


def save_70b(folder):
    """Llama 3 70B's 723 tensors in 30 sparse shards. Returns where each one's weights start."""
    hidden, inner, vocabulary = 8192, 28672, 128256
    layer = {f"self_attn.{k}_proj": [hidden if k in "qo" else 1024, hidden] for k in "qkvo"}
    layer |= {f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {f"model.layers.{n}.{name}.weight": s for n in range(80) for name, s in layer.items()}
    shapes |= {f"{name}.weight": [vocabulary, hidden] for name in ("model.embed_tokens", "lm_head")}
    shapes |= {"model.norm.weight": [hidden]}
    files = {
        name: f"model-{30 * n // 723 + 1:05}-of-00030.safetensors" for n, name in enumerate(shapes)
    }
    starts = {
        file: save_sparse(folder / file, {n: s for n, s in shapes.items() if files[n] == file})
        for file in set(files.values())
    }
    names = [f"model.layers.{n}.self_attn.{kind}_scale" for n in range(80) for kind in "qkv"]
    save_file({name: np.array([0.25], np.float32) for name in names}, folder / SCALES)
    write_json(folder / INDEX, {"weight_map": files | dict.fromkeys(names, SCALES)})
    sizes = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    sizes |= {"hidden_size": hidden, "head_dim": 128, "vocab_size": vocabulary}
    write_json(folder / "config.json", CONFIG | sizes | {"quantization_config": KV_ONLY})
    return starts


@pytest.mark.skipif(not os.access("/proc/self/io", os.R_OK), reason="needs Linux's I/O counters")
def test_a_static_check_of_70b_reads_only_samples_of_weights_and_imports_no_torch(tmp_path):
    script = """
import json, runpy, sys
from pathlib import Path
import kvcalib

def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])

try:
    runpy.run_module("kvcalib", run_name="__main__")
finally:
    before = bytes_read()
    kvcalib.verify(sys.argv[2], static=True)
    heavy = sorted({"torch", "transformers", "ml_dtypes"} & set(sys.modules))
    print(json.dumps([bytes_read() - before, heavy]), file=sys.stderr)
"""
    starts = save_70b(tmp_path)
    command = [sys.executable, "-c", script, "verify", tmp_path, "--static", "--json"]
    run = subprocess.run(command, capture_output=True, check=True)
    assert len(json.loads(run.stdout)["engines"]["vllm"]["layers"]) == 80
    read, heavy = json.loads(run.stderr)
    whole = sum((tmp_path / file).stat().st_size for file in (SCALES, INDEX, "config.json"))
    samples, rest = divmod(read - whole - sum(starts.values()), fingerprint.SAMPLE_BYTES)
    assert 9 * 80 <= samples <= 9 * 80 + 3 + fingerprint.SPREAD_SAMPLES  # 12 MB
    assert heavy == [] and rest < 256  # the counter's own file
