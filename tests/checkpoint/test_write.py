"""What an output holds, and how its files get there."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Queue

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvcalib
from kvcalib.checkpoint import shards
from kvcalib.checkpoint.card import with_section
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.edit import with_scale_tensors, with_tensors
from kvcalib.checkpoint.write import Draft, check_space, choose_destination, reserved
from kvcalib.checkpoint.write.copier import Copier
from kvcalib.commands import calibrate_model
from kvcalib.errors import OptionError, OutputError
from kvcalib.options import OutputOptions
from testkit.models.checkpoints import INDEX, KV_ONLY, read_tensors, write_json
from testkit.models.tiny import edit_json
from tests.checkpoint.folders import (
    CONFIG,
    FIRST,
    SCALES,
    SECOND,
    calibrated,
    contents,
    read_raw,
)
from tests.support import runs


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


def test_only_unchanged_weight_shards_are_linked(model, tmp_path):
    result = kvcalib.apply(model, model, tmp_path / "out", link=True)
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


@pytest.mark.parametrize("options", [{}, {"copy": True}])
def test_nothing_done_to_an_output_reaches_its_source(model, tmp_path, no_reflinks, options):
    before = contents(model)
    result = kvcalib.apply(model, model, tmp_path / "out", **options)
    assert "1 copied" in summary(result) and not linked(result.output)
    for file in result.output.iterdir():
        file.write_text("overwritten")
    assert contents(model) == before


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("change", ["values", "size", "none"])
def test_an_edit_reaches_only_its_own_copy_of_a_shard(model, tmp_path, change, in_place):
    (model / FIRST).chmod(0o444)
    os.link(model / FIRST, twin := tmp_path / "twin")
    source, expected, old = open_checkpoint(model), load_file(twin), twin.read_bytes()
    name, plan = "model.layers.0.self_attn.k_proj.weight", with_scale_tensors(source, [])
    edited, header = plan, source.weights[name]
    if change != "none":
        rows = header.shape[0] + (change == "size")
        expected[name] = torch.zeros(rows, header.shape[1], dtype=torch.bfloat16)
        size = expected[name].nbytes
        new = replace(header, shape=(rows, header.shape[1]), end=header.start + size)
        edited = with_tensors(plan, {name: replace(new, content=partial(bytes, size))})

    output = model if in_place else tmp_path / "out"
    options = OutputOptions(output=None if in_place else output, in_place=in_place, link=True)
    draft = Draft(source, choose_destination(source.files, options))
    with reserved(draft.destination), draft.copying(plan, (name,)):
        draft.write(edited, {})
        draft.put_in_place({})
    torch.testing.assert_close(load_file(output / FIRST), expected, rtol=0, atol=0)
    assert twin.read_bytes() == old and (output / FIRST).samefile(twin) == (change == "none")
    assert (output / FIRST).stat().st_mode == twin.stat().st_mode


def test_link_does_not_go_with_copy(model, tmp_path):
    with pytest.raises(OptionError, match="--link and --copy"):
        kvcalib.apply(model, model, tmp_path / "out", link=True, copy=True)


def test_in_place_copies_only_what_lies_elsewhere_or_when_asked(model, tmp_path):
    inode = (model / FIRST).stat().st_ino
    assert "1 kept" in summary(kvcalib.apply(model, model, in_place=True))
    assert (model / FIRST).stat().st_ino == inode and not linked(model)
    os.link(model / FIRST, tmp_path / "twin")
    kvcalib.apply(model, model, in_place=True, copy=True)
    assert not linked(model)
    (model / FIRST).symlink_to(shutil.move(model / FIRST, tmp_path / "blob"))
    kvcalib.apply(model, model, in_place=True)
    assert not (model / FIRST).samefile(tmp_path / "blob")


@pytest.mark.parametrize("in_place", [False, True])
def test_no_file_is_more_open_than_its_source(model, tmp_path, in_place):
    (model / "README.md").write_bytes(with_section(b"Mine", "old"))
    for file in model.iterdir():
        file.chmod(0o600)
    model.chmod(0o750)
    output = kvcalib.apply(model, model, None if in_place else tmp_path / "out", in_place=in_place)
    assert {file.stat().st_mode & 0o777 for file in output.output.iterdir()} == {0o600}
    assert output.output.stat().st_mode & 0o027 == 0


@pytest.mark.parametrize("align", [False, True])
def test_shards_are_copied_while_the_model_runs(tiny_llama, tmp_path, monkeypatch, align):
    copy, measure, copied = Copier.copy, calibrate_model.measure_scales, Queue()

    def watched(copier, origin, target):
        outcome = copy(copier, origin, target)
        if origin.endswith(".safetensors"):
            copied.put(origin)
        return outcome

    def after_the_copies(*arguments):
        copied.get(timeout=60)
        return measure(*arguments)

    monkeypatch.setattr(Copier, "copy", watched)
    monkeypatch.setattr(calibrate_model, "measure_scales", after_the_copies)
    runs.calibrated(tiny_llama, tmp_path / "out", method="search", align=align, samples=2)
    assert copied.empty()


def test_another_file_system_gets_copies(model, other_device):
    result = kvcalib.apply(model, model, other_device / "out", link=True)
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
    kept += ["spiece.model", "tokenizer.model.v7", "LICENSE-MIT.txt", "own.py", "helper.py"]
    private = ["hf_token.txt", "license_key.txt", "train.log", "train.py", "trainer_state.json"]
    for file in (*kept, *private, ".git", ".env", "weights.bin", "z/params.json"):
        (model / file).parent.mkdir(exist_ok=True)
        (model / file).write_text(file)
    (model / "own.py").write_text("from .helper import x")
    edit_json(model / "config.json", lambda config: config.update(auto_map={"AutoModel": "own.M"}))
    os.mkfifo(model / "pipe")
    result = kvcalib.apply(model, model, tmp_path / "out")
    written = {file for file, data in contents(result.output).items() if data}
    ours = {FIRST, SECOND, SCALES, INDEX, "config.json", "tokenizer.json", "kvcalib.json"}
    assert written == ours | set(kept)
    assert summary(result).endswith(f"Left out: {', '.join(private)}, weights.bin, z/.")


def test_no_existing_file_is_opened_for_writing_and_nothing_is_printed(model):
    script = """
import os, sys, kvcalib
opened = []
def watch(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        opened.append(os.path.exists(arguments[0]))
sys.addaudithook(watch)
for options in ({}, {"force": True}, {"force": True, "link": True}):
    kvcalib.apply("model", "model", "out", **options)
kvcalib.apply("model", "out", in_place=True)
assert len(opened) > 20 and not any(opened) and "torch" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=model.parent, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_draft_is_whole_and_takes_its_place_only_when_told(model, tmp_path, in_place):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/rag.jinja").write_text("rag")
    source, output = open_checkpoint(model), None if in_place else tmp_path / "out"
    edited, before = with_scale_tensors(source, []), contents(tmp_path)
    destination = choose_destination(source.files, OutputOptions(output=output, in_place=in_place))
    with reserved(destination):
        Draft(source, destination).write(edited, {})
    assert contents(tmp_path) == before

    with reserved(destination):
        draft = Draft(source, destination)
        staged = draft.write(edited, {})
        assert staged.weights.keys() == source.weights.keys() and not staged.scales
        assert staged.other_files == ("kvcalib.json", "tokenizer.json")
        assert staged.name == str(output or model)
        assert (draft.folder / "additional_chat_templates/rag.jinja").read_text() == "rag"
        assert draft.put_in_place({"figure": 1}).code == "weight-files"
    assert json.loads((destination.path / "kvcalib.json").read_text())["figure"] == 1
    assert not any(path.is_symlink() for path in destination.path.rglob("*"))


def space_needed(model, output, prefixes=(), **options):
    source = open_checkpoint(model)
    destination = choose_destination(source.files, OutputOptions(output=output, **options))
    return check_space(source, with_scale_tensors(source, []), destination, prefixes)


def test_the_space_needed_is_what_is_not_linked(model, tmp_path, other_device):
    needed = partial(space_needed, model, tmp_path / "out", link=True)
    least, first = needed(), len(read_raw(model / FIRST)[1])
    assert needed(link=False) == least + first
    assert space_needed(model, other_device / "out", link=True) == least + first
    assert space_needed(model, None, in_place=True) <= least
    assert needed(prefixes=("model.layers.0.self_attn.q",)) == least + first
    assert needed(prefixes=("model.layers.1.self_attn.q",)) == least
    (model / FIRST).symlink_to(shutil.move(model / FIRST, other_device))
    assert needed() == least + first


def test_reflinks_need_no_space(model, tmp_path, monkeypatch, no_reflinks):
    least = space_needed(model, tmp_path / "out", link=True)
    usage = shutil.disk_usage(tmp_path)._replace(free=least)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match="free"):
        space_needed(model, tmp_path / "out")
    monkeypatch.setattr(fcntl, "ioctl", lambda *arguments: 0)
    assert space_needed(model, tmp_path / "out") == least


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


@pytest.mark.slow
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
    in_place, link = draw(st.booleans()), draw(st.booleans())

    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "_CHUNK_BYTES", draw(st.sampled_from([7, 1 << 20])))
        model, output = Path(root, "model"), None if in_place else Path(root, "out")
        model.mkdir()
        for file in set(places.values()):
            save_file({n: t for n, t in (weights | old).items() if places[n] == file}, model / file)
        if len(files) > 1:
            write_json(model / INDEX, {"weight_map": places})
        write_json(model / "config.json", config | {"quantization_config": KV_ONLY})
        output = kvcalib.apply(model, model, output, in_place=in_place, link=link).output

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
