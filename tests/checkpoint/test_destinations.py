"""What a run refuses to replace, and what it keeps of the folder that it does replace."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.write import Draft, choose_destination, staging
from kvcalib.errors import CheckpointError, OptionError, OutputError
from kvcalib.options import OutputOptions
from tests.checkpoint.folders import (
    FIRST,
    INDEX,
    calibrated,
    contents,
    k_scale,
    lone,
    scales,
    weights,
)
from tests.checkpoint.folders import save as save_folder
from tests.support.runs import write_rows


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return calibrated(tmp_path / "model")


@pytest.fixture
def refusal(model, tmp_path):
    def refuse(output=None, *, scale_source=model, target=model, **options):
        before = contents(tmp_path)
        with pytest.raises((OutputError, OptionError, CheckpointError)) as caught:
            kvcalib.apply(scale_source, target, output, **options)
        assert contents(tmp_path) == before
        return f"{caught.value} {caught.value.fix}"

    return refuse


def add_belongings(folder):
    for file in (".git/objects/ab", "eval/scores.json", "notes.txt", "data.jsonl", "train.py"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(file)
    (folder / "empty").mkdir(mode=0o700)
    (folder / "results").symlink_to("eval")
    (folder / "dangling").symlink_to("nowhere")


def test_an_existing_output_needs_force(model, refusal):
    lone(Path("out"))
    assert "use --force" in refusal("out")


def test_an_empty_folder_needs_no_force(model):
    Path("out").mkdir(mode=0o750)
    assert kvcalib.apply(model, model, "out").ok
    assert Path("out").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("spelling", ["model", "model/", "./model/../model", "alias"])
def test_the_input_is_no_output(refusal, spelling, force):
    Path("alias").symlink_to("model")
    assert "use --in-place" in refusal(spelling, force=force)


@pytest.mark.parametrize(
    "files",
    [["notes.txt"], ["config.json"], ["model.safetensors"], ["config.json", "vectors.safetensors"]],
)
def test_force_replaces_only_a_checkpoint(refusal, files):
    Path("out").mkdir()
    for file in files:
        Path("out", file).write_text("{}")
    assert "not a checkpoint" in refusal("out", force=True)
    assert "not a checkpoint" in refusal(f"out/{files[0]}", force=True)


@pytest.mark.parametrize("role", ["scale_source", "target"])
def test_force_spares_either_input(refusal, role):
    inner = calibrated(lone(Path("out")) / "inner")
    assert "contains the input" in refusal("out", force=True, **{role: inner})
    assert "is the input" in refusal(inner, force=True, **{role: inner})


@pytest.mark.parametrize("role", ["scale_source", "target"])
@pytest.mark.parametrize("passing_through", [False, True])
def test_force_spares_what_an_input_links_to(model, refusal, role, passing_through):
    output, linked = calibrated(Path("out")), calibrated(Path("linked"))
    (linked / FIRST).unlink()
    (linked / FIRST).symlink_to(f"../out/{FIRST}")
    if passing_through:
        (output / FIRST).unlink()
        (output / FIRST).symlink_to(model / FIRST)
    assert f"{FIRST} links to a file in out" in refusal("out", force=True, **{role: linked})
    assert "links to a file in" in refusal(scale_source=linked, target=output, in_place=True)


def test_the_hub_cache_is_never_an_output(refusal):
    snapshot = calibrated(Path("hub/models--org--name/snapshots/abc"))
    Path("alias").symlink_to(snapshot)
    for output in (snapshot, snapshot / "new", snapshot.parent / "new", "alias"):
        assert "hub cache" in refusal(output, force=True)
    assert "hub cache" in refusal(target=snapshot, in_place=True)
    assert "not a checkpoint" in refusal("hub", force=True)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("", "Give a folder's name"),
        ("a\0b", "Give a folder's name"),
        ("/", "contains the input"),
        ("x" * 250, "too long"),
        ("model/config.json/out", "Not a directory"),
    ],
    ids=["empty", "nul", "root", "long", "under-a-file"],
)
def test_impossible_paths_are_explained(refusal, output, words):
    assert words in refusal(output)


@pytest.mark.parametrize(("mount", "words"), [("out", "-o out/model"), ("data", "holds the mount")])
def test_mount_points_are_refused_before_any_work(refusal, monkeypatch, mount, words):
    (lone(Path("out")) / "data").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == mount)
    assert words in refusal("out", force=True)


def test_a_file_system_without_exchange_takes_only_new_folders(model, refusal, monkeypatch):
    monkeypatch.setattr(staging, "_RENAME_EXCHANGE", 1 << 20)  # the kernel answers EINVAL
    assert kvcalib.apply(model, model, "out").ok
    assert "new folder with -o" in refusal(in_place=True)
    assert "new folder with -o" in refusal("out", force=True)
    with pytest.raises(OutputError, match="cannot exchange"):  # before the data is looked for
        kvcalib.calibrate(model, in_place=True, data="absent.jsonl")


def test_too_little_space_is_known_before_any_work(model, refusal, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "has 100 free" in refusal("out")
    with pytest.raises(OutputError, match="has 100 free"):
        kvcalib.calibrate(model, "out", data="absent.jsonl")


def test_force_drops_the_old_checkpoint_and_keeps_the_rest(model):
    old = save_folder(Path("out"), {"model-old.safetensors": weights(0)})
    for stale in ("hf_quant_config.json", "adapter_config.json", "chat_template.jinja"):
        (old / stale).write_text("{}")
    add_belongings(old)
    Path("mine").mkdir()
    add_belongings(Path("mine"))
    fresh = kvcalib.apply(model, model, "fresh").output
    result = kvcalib.apply(model, model, "out", force=True)
    assert contents("out") == contents(fresh) | contents("mine")
    assert any(
        "Kept from the replaced folder: .git, dangling" in f.message for f in result.findings
    )


@pytest.mark.parametrize(
    "file",
    [
        "consolidated_chats.jsonl",
        "consolidated_eval/scores.json",
        "embeddings.safetensors",
        "search.index.json",
        "modeling_notes.py",
        "tokenizer.model.bak",
        "pytorch_model_ema.bin",
        "adapter_model.safetensors",
        "vocab.txt/words",
        "additional_chat_templates/notes.md",
    ],
)
def test_force_keeps_what_only_looks_like_part_of_a_checkpoint(model, file):
    path = lone(Path("out")) / file
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    result = kvcalib.apply(model, model, "out", force=True)
    assert result.ok and path.read_text() == "mine"
    removed = "Removed from the replaced folder: config.json, model.safetensors, tokenizer.json."
    assert any(removed in finding.message for finding in result.findings)


@pytest.mark.parametrize("name", ["modeling_x.py", "README.md", FIRST])
def test_force_renames_a_file_whose_name_the_output_needs(model, name):
    old = save_folder(Path("out"), {"model-old.safetensors": weights(0)})
    (old / name).write_text("mine")
    if name != FIRST:
        (model / name).write_text("the model's")
    result = kvcalib.apply(model, model, "out", force=True)
    assert (old / name).read_bytes() == (model / name).read_bytes()
    assert (old / f"{name}.old").read_text() == "mine"
    assert any(f"{name} (now {name}.old)" in finding.message for finding in result.findings)


def test_force_removes_the_code_and_templates_that_the_old_checkpoint_names(model):
    old = lone(Path("out"))
    (old / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.T", null]}}')
    (old / "own.py").write_text("from .helper import x")
    (old / "helper.py").write_text("x = 1")
    (old / "additional_chat_templates").mkdir()
    (old / "additional_chat_templates/tools.jinja").write_text("stale")
    kvcalib.apply(model, model, "out", force=True)
    assert contents("out") == contents(kvcalib.apply(model, model, "fresh").output)


@pytest.mark.parametrize("name", ["consolidated_chats.jsonl", "vocab.txt"])
def test_force_never_removes_the_run_s_own_data(tiny_llama, tmp_path, name):
    data = lone(tmp_path / "out") / name
    text = '{"text": "one row"}\n' if name.endswith(".jsonl") else "one row\n"
    data.write_text(text)
    options = {"data": data, "method": "amax", "no_verify": True, "force": True}
    kvcalib.calibrate(tiny_llama, tmp_path / "out", **options)
    assert data.read_text() == text


@pytest.mark.parametrize("can_link", [True, False])
def test_in_place_keeps_everything_but_what_it_edits(model, monkeypatch, can_link):
    def refuse(*paths):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    folder = lone(Path("lone"))
    add_belongings(folder)
    (folder / "optimizer.pt").write_text("state")
    (folder / "config.json").chmod(0o600)
    before = contents(folder)
    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    assert kvcalib.apply(model, folder, in_place=True).ok
    after = contents(folder)
    assert after["model-00001-of-00001.safetensors"] == before.pop("model.safetensors")
    assert {file for file in before if after[file] != before[file]} == {"config.json"}
    modes = [(folder / entry).stat().st_mode & 0o777 for entry in ("config.json", "empty")]
    assert modes == [0o600, 0o700]


def test_in_place_keeps_an_open_log_and_a_link_to_the_folder(model):
    Path("current").symlink_to("model")
    with (model / "run.log").open("w") as log:
        assert kvcalib.apply(model, "current", in_place=True).ok
        log.write("done")
    assert Path("current").is_symlink() and Path("current/run.log").read_text() == "done"


def test_in_place_refuses_a_lone_shard_that_would_hide_the_index(model, refusal):
    shutil.copy(lone(Path("lone")) / "model.safetensors", model)
    assert "transformers would load it" in refusal(in_place=True)
    assert kvcalib.apply(model, model, "out").ok and not Path("out/model.safetensors").exists()


@pytest.mark.parametrize(("inside", "name"), [(".", "."), ("eval", "..")])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_run_from_inside_the_replaced_folder_stays_in_it(model, inside, name, in_place):
    folder = calibrated(model.with_name("out"), 0.5)
    add_belongings(folder)
    os.chdir(folder / inside)
    paths = (name,) if in_place else (model, name)
    result = kvcalib.apply(model, *paths, in_place=in_place, force=True)
    assert k_scale(result) == 0.25 and Path.cwd() == folder / inside
    assert any('cd "$PWD"' in finding.message for finding in result.findings)


def test_an_output_inside_the_source_leaves_the_source_as_it_was(model):
    before = contents(model)
    for force in (False, True):
        assert kvcalib.apply(model, model, model / "fp8", force=force).ok
    assert (model / "fp8" / INDEX).exists() and not (model / "fp8/fp8").exists()
    shutil.rmtree(model / "fp8")
    assert contents(model) == before


def test_a_folder_that_appears_during_the_run_is_not_replaced(model):
    source = open_checkpoint(model)
    destination = choose_destination(source.files, OutputOptions(output="out"))
    with staging.reserved(destination), pytest.raises(OutputError, match="already exists"):
        draft = Draft(source, destination)
        draft.write(source, {})
        before = contents(lone(Path("out")))
        draft.put_in_place({})
    assert contents("out") == before


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "url", ["s3://b/m", "gs://b", "hf://org/m", "S3A://b/", "file:///m", "cache::s3://b", "s3://"]
)
def test_a_url_is_no_output(model, refusal, url, kind):
    assert "writes only local files" in refusal(kind(url))
    with pytest.raises(OptionError, match=r"^--report .* is a URL"):
        kvcalib.verify(model, static=True, report=kind(url))


@pytest.mark.parametrize("name", ["llama:8b", "runs/12:30:/out", "./s3:/out"])
def test_a_colon_alone_makes_no_url(model, name):
    assert kvcalib.apply(model, model, name).ok


def test_a_path_that_is_not_utf8_is_refused_in_valid_text(model, refusal):
    latin1 = os.fsdecode(b"caf\xe9")
    Path("link").symlink_to(calibrated(Path("plain")).rename(latin1))
    (lone(Path("lone")) / "model.safetensors").rename(f"lone/{latin1}.safetensors")
    messages = [refusal(name) for name in (f"{latin1}2", "link/out", "\ud800")]
    messages += [refusal("out", target=name) for name in (latin1, "lone")]
    messages += [refusal(target="link", in_place=True)]
    assert all(b"is not UTF-8" in message.encode() for message in messages)


def test_names_that_are_not_utf8_reach_neither_the_record_nor_a_finding(tiny_llama, tmp_path):
    latin1 = os.fsdecode(b"caf\xe9")
    (shutil.copytree(tiny_llama, tmp_path / latin1) / f"{latin1}.bin").write_text("left out")
    (tmp_path / "link").symlink_to(latin1)
    data = write_rows(tmp_path / f"{latin1}.jsonl", [8, 8])
    options = {"data": data, "method": "amax", "no_verify": True}
    result = kvcalib.calibrate(tmp_path / "link", tmp_path / "out", **options)
    record = json.loads((tmp_path / "out/kvcalib.json").read_text())
    assert json.dumps(record, ensure_ascii=False).encode().count(b"caf") >= 1
    assert any(b"Left out: caf" in f.message.encode() for f in result.findings)


def test_force_keeps_a_params_file_and_an_adapter_that_are_not_the_checkpoints(model):
    old = lone(Path("out"))
    for file in ("params.json", "adapter_config.json", "adapter_model.safetensors"):
        (old / file).write_text(file)
    assert kvcalib.apply(model, model, "out", force=True).ok
    after = contents("out")
    assert after["params.json"] == b"params.json" and "adapter_config.json" not in after
    assert after["adapter_config.json.old"] == b"adapter_config.json"
    Path("out/consolidated.safetensors").write_text("Mistral's")
    kvcalib.apply(model, model, "out", force=True)
    assert contents("out").keys() == after.keys() - {"params.json"}


def test_force_keeps_each_link_on_the_way_to_the_data(model):
    Path("rows.txt").write_text("one row")
    (lone(Path("out")) / "vocab.txt").symlink_to("../rows.txt")
    source = open_checkpoint(model)
    options = OutputOptions(output="out", force=True)
    destination = choose_destination(source.files, options, data=["out/vocab.txt"])
    with staging.reserved(destination):
        draft = Draft(source, destination)
        draft.write(source, {})
        draft.put_in_place({})
    assert Path("out/vocab.txt").read_text() == "one row"


def test_in_place_sets_aside_a_backup_of_scales(model):
    source = calibrated(Path("source"), 0.5)
    save_file(scales(0.125), model / "backup.safetensors")
    backup = (model / "backup.safetensors").read_bytes()
    result = kvcalib.apply(source, model, in_place=True)
    assert result.ok and (model / "backup.safetensors.old").read_bytes() == backup
    assert any("(now backup.safetensors.old)" in finding.message for finding in result.findings)


@pytest.mark.parametrize("mode", ["new", "force", "in-place"])
def test_files_saved_just_before_the_exchange_are_kept(model, monkeypatch, mode):
    output, put_in_place = Path("out"), staging._swap
    if mode != "new":
        add_belongings(lone(output))

    def save_first(*folders):
        (output / "eval").mkdir(parents=True, exist_ok=True)
        (output / "eval/late.json").write_text("late")
        (output / "next").write_text("saved again")
        (output / "next").replace(output / "notes.txt")
        put_in_place(*folders)

    monkeypatch.setattr(staging, "_swap", save_first)
    paths = (output,) if mode == "in-place" else (model, output)
    assert kvcalib.apply(model, *paths, in_place=mode == "in-place", force=mode == "force").ok
    after = contents(output)
    assert after["eval/late.json"] == b"late" and b"saved again" in after.values()


def test_only_what_a_run_made_is_cleared_from_the_stage(model, refusal):
    stage = Path(".out.kvcalib-stage")
    leftover = calibrated(stage / ("0" * 32))
    assert "would clear" in refusal("out", target=leftover)
    (stage / "rescued").mkdir()
    (stage / "rescued/notes.txt").write_text("mine")
    assert kvcalib.apply(model, model, "out").ok
    assert contents(stage) == {"rescued": False, "rescued/notes.txt": b"mine"}
