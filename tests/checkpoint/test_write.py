"""What an output holds, and how its files get there."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import kvcalib
from kvcalib.checkpoint import shards
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.edit import with_scale_tensors
from kvcalib.checkpoint.write import bytes_to_write, choose_destination, reserved, writing
from testkit.models.checkpoints import INDEX, KV_ONLY, base_model, read_tensors, write_json
from tests.checkpoint.folders import (
    CONFIG,
    FIRST,
    SCALES,
    SECOND,
    calibrated,
    contents,
    read_raw,
)


@pytest.fixture
def model(tmp_path):
    return calibrated(tmp_path / "model")


@pytest.fixture
def no_reflinks(monkeypatch):
    def refuse(*arguments):
        raise OSError

    monkeypatch.setattr(fcntl, "ioctl", refuse)


@pytest.fixture
def other_device(tmp_path):
    memory = Path("/dev/shm")
    if not memory.is_dir() or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder)


def summary(result):
    return next(f.message for f in result.findings if f.code == "weight-files")


def linked(folder):
    return [path.name for path in folder.iterdir() if path.stat().st_nlink > 1 and path.is_file()]


def test_only_unchanged_weight_shards_are_linked(model, tmp_path, no_reflinks):
    result = kvcalib.apply(model, model, tmp_path / "out")
    assert summary(result) == "Weight files: 1 hard-linked, 1 rewritten."
    assert linked(result.output) == [FIRST] and (result.output / FIRST).samefile(model / FIRST)
    assert read_raw(result.output / SECOND)[0]["__metadata__"]["owner"] == "tests"


def test_a_reflink_is_preferred(model, tmp_path, monkeypatch):
    def clone(target, request, source):
        assert request == 0x40049409  # FICLONE, from linux/fs.h
        os.sendfile(target.fileno(), source, 0, os.fstat(source).st_size)

    monkeypatch.setattr(fcntl, "ioctl", clone)
    result = kvcalib.apply(model, model, tmp_path / "out")
    assert "1 reflinked" in summary(result) and not linked(result.output)
    assert (result.output / FIRST).read_bytes() == (model / FIRST).read_bytes()


def test_copy_shares_nothing(model, tmp_path):
    result = kvcalib.apply(model, model, tmp_path / "out", copy=True)
    assert "1 copied" in summary(result) and not linked(result.output)


def test_another_file_system_gets_copies(model, other_device):
    result = kvcalib.apply(model, model, other_device / "out")
    assert "1 copied" in summary(result)
    assert (result.output / FIRST).read_bytes() == (model / FIRST).read_bytes()


def test_links_resolve_to_real_files(model, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for path in model.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(f"../model/{path.name}")
    kvcalib.apply(model, tmp_path / "snapshot", tmp_path / "out")
    shutil.rmtree(model)
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert kvcalib.verify(tmp_path / "out", static=True).ok


def test_a_new_folder_takes_the_models_files_and_names_the_others(model, tmp_path):
    kept = ["LICENSE", "modeling_x.py", ".gitattributes", "additional_chat_templates/rag.jinja"]
    for file in (*kept, ".git", ".env", "pytorch_model.bin", "original/params.json"):
        (model / file).parent.mkdir(exist_ok=True)
        (model / file).write_text(file)
    os.mkfifo(model / "pipe")
    result = kvcalib.apply(model, model, tmp_path / "out")
    written = {file for file, data in contents(result.output).items() if data}
    ours = {FIRST, SECOND, SCALES, INDEX, "config.json", "tokenizer.json", "kvcalib.json"}
    assert written == ours | set(kept)
    assert summary(result).endswith("Left out: original/, pytorch_model.bin.")


def test_no_existing_file_is_opened_for_writing_and_nothing_is_printed(model):
    script = """
import os, sys, kvcalib
opened = []
def watch(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        opened.append(os.path.exists(arguments[0]))
sys.addaudithook(watch)
for options in ({}, {"force": True}, {"force": True, "copy": True}):
    kvcalib.apply("model", "model", "out", **options)
kvcalib.apply("model", "out", in_place=True)
assert len(opened) > 20 and not any(opened) and "torch" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=model.parent, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_draft_is_whole_and_takes_its_place_only_on_a_clean_exit(model, tmp_path, in_place):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/rag.jinja").write_text("rag")
    source, output = open_checkpoint(model), None if in_place else tmp_path / "out"
    edited, before = with_scale_tensors(source, []), contents(tmp_path)
    destination = choose_destination(source.files, output, in_place=in_place, force=False)
    with (
        pytest.raises(ZeroDivisionError),
        reserved(destination),
        writing(source, edited, destination, copy=False) as draft,
    ):
        draft.record = {"figure": 1 / 0}
    assert contents(tmp_path) == before

    with reserved(destination), writing(source, edited, destination, copy=False) as draft:
        opened = open_checkpoint(draft.folder)
        assert opened.weights.keys() == source.weights.keys() and not opened.scales
        assert opened.other_files == ("tokenizer.json",)
        assert (draft.folder / "additional_chat_templates/rag.jinja").read_text() == "rag"
        draft.record = {"figure": 1}
    assert json.loads((destination.path / "kvcalib.json").read_text())["figure"] == 1
    assert not any(path.is_symlink() for path in destination.path.rglob("*"))
    assert [finding.code for finding in draft.findings] == ["weight-files"]


def test_bytes_to_write_counts_what_cannot_be_linked(model, tmp_path, other_device):
    def needed(output=tmp_path / "out", copy=False, prefixes=()):
        source = open_checkpoint(model)
        destination = choose_destination(source.files, output, in_place=False, force=False)
        edited = with_scale_tensors(source, [])
        return bytes_to_write(source, edited, destination, copy, prefixes)

    least, first = needed(), len(read_raw(model / FIRST)[1])
    assert needed(copy=True) == needed(other_device / "out") == least + first
    assert needed(prefixes=("model.layers.0.self_attn.q",)) == least + first
    assert needed(prefixes=("model.layers.1.self_attn.q",)) == least
    (model / FIRST).symlink_to(shutil.move(model / FIRST, other_device))
    assert needed() == least + first


def test_the_record_holds_no_path_secret_or_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_confidential")
    data, model = tmp_path / "rows.jsonl", base_model("llama")
    write_json(data, {"text": "a confidential sentence about a patient"})
    write_json(tmp_path / "recipe.json", {"data": [str(data)]})
    options = {"recipe": tmp_path / "recipe.json", "no_verify": True, "device": "cpu"}
    first = kvcalib.calibrate(model, tmp_path / "first", **options).output
    for output in (first, kvcalib.apply(first, model, tmp_path / "second").output):
        text = (output / "kvcalib.json").read_text()
        assert "rows.jsonl" in text and "sha256" in text
        assert "confidential" not in text and "/" not in text


DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32]
DTYPES += [torch.uint8, torch.int64, torch.int16, torch.bool]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 5), max_size=3))
    tensor = torch.zeros(shape, dtype=dtype)
    raw = tensor.view(-1).view(torch.uint8)
    random = torch.Generator().manual_seed(draw(st.integers(0, 255)))
    raw.random_(2 if dtype is torch.bool else 256, generator=random)
    return tensor


def stored(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_round_trip(data):
    """Any tensors in any shards come back bit for bit, with each scale once, as float32."""
    draw, layers = data.draw, data.draw(st.integers(1, 3))
    modules = [f"model.layers.{layer}.self_attn" for layer in range(layers)]
    weights = {f"{m}.q_proj.weight": torch.ones(2, 2, dtype=torch.bfloat16) for m in modules}
    weights |= {f"model.é{n}": t for n, t in enumerate(draw(st.lists(tensors(), max_size=5)))}
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    value, shape = st.floats(2**-10, 2**10, width=32), draw(st.sampled_from([(), (1,)]))
    old = {
        f"{m}.{k}_scale": torch.full(shape, draw(value), dtype=dtype) for m in modules for k in "kv"
    }
    files = draw(st.sampled_from([["model.safetensors"], [FIRST, SECOND], [FIRST, SECOND, SCALES]]))
    places = {name: draw(st.sampled_from(files)) for name in weights | old}
    config = CONFIG | {"num_hidden_layers": layers, "extra": draw(JSON)}
    in_place, copy = draw(st.booleans()), draw(st.booleans())

    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "_CHUNK_BYTES", draw(st.sampled_from([7, 1 << 20])))
        model, output = Path(root, "model"), None if in_place else Path(root, "out")
        model.mkdir()
        for file in set(places.values()):
            save_file({n: t for n, t in (weights | old).items() if places[n] == file}, model / file)
        if len(files) > 1:
            write_json(model / INDEX, {"weight_map": places})
        write_json(model / "config.json", config | {"quantization_config": KV_ONLY})
        output = kvcalib.apply(model, model, output, in_place=in_place, copy=copy).output

        expected = weights | {name: scale.float().reshape(1) for name, scale in old.items()}
        found = read_tensors(output)
        assert {n: stored(t) for n, t in found.items()} == {
            n: stored(t) for n, t in expected.items()
        }
        index = json.loads((output / INDEX).read_text())
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in found.values())
        assert {p.name for p in output.glob("*.safetensors")} == set(index["weight_map"].values())
        for name, file in index["weight_map"].items():
            with safe_open(output / file, "pt") as shard:
                assert name in list(shard.keys())
        assert len({index["weight_map"][name] for name in old}) == 1
        written = json.loads((output / "config.json").read_text())
        assert written == config | {"quantization_config": KV_ONLY}
