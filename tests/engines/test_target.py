"""A verdict is for what the user names, else for what is on this machine, else for an H100."""

import json
import os

import pytest

import kvcalib
from kvcalib.engines import target
from kvcalib.report.sections import coverage
from testkit.models import checkpoints as ck
from testkit.models.tiny import save_model
from tests.support.runs import calibrated, codes, finding, written_scales

H100, A100 = "NVIDIA H100 80GB HBM3, 9.0", "NVIDIA A100-SXM4-80GB, 8.0"
RTX_4090 = "NVIDIA GeForce RTX 4090, 8.9"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its heads are of a size that every GPU has a backend for."""
    root = tmp_path_factory.mktemp("wide")
    return ck.make_checkpoint(root / "out", base=save_model(root / "base", head_dim=64))


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def plug(*names, visible=None):
        (folder := tmp_path / "bin").mkdir()
        lines = (f"echo '{n}, GPU-{n}abc, {name}'" for n, name in enumerate(names))
        (folder / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *lines]))
        (folder / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return plug


@pytest.fixture
def install(tmp_path, monkeypatch):
    def installed(package, version):
        (folder := tmp_path / "site" / f"{package}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
        monkeypatch.setitem(target.PACKAGES, package, package)

    return installed


def last_line(result):
    return dict(coverage(result))["Engine"].partition(":")[0]


def test_with_nothing_here_the_last_lines_say_what_is_assumed(wide):
    result = kvcalib.verify(wide, static=True)
    assert result.ok and last_line(result) == "vllm 0.36.0 (assumed) on H100 (assumed)"


def test_what_is_here_is_judged_unless_the_user_names_another(wide, cards, install):
    cards(A100)
    install("vllm", "0.24.0")
    here = kvcalib.verify(wide, static=True)
    assert last_line(here) == "vllm 0.24.0 (detected) on A100 (detected)"
    assert (
        here.engines == kvcalib.verify(wide, static=True, engine="vllm==0.24.0", gpu="a100").engines
    )
    named = kvcalib.verify(wide, static=True, engine="vllm==0.35.0", gpu="h100")
    assert named.ok and last_line(named) == "vllm 0.35.0 on H100"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_installed_release_that_is_not_modelled_is_a_doubt(wide, install, engine):
    install(engine, "0.30.0")
    result = kvcalib.verify(wide, static=True, engine=engine)
    advised = finding(result, "unmodelled-version").fix.split("`--engine ")[1].partition("`")[0]
    assert not result.ok and kvcalib.verify(wide, static=True, engine=advised).ok


@pytest.mark.parametrize(
    ("visible", "gpu"),
    [(None, "a100"), ("1", "h100"), ("1,0", "h100"), ("GPU-1a", "h100"), ("", None), ("-1", None)],
)
def test_cuda_visible_devices_chooses_the_card(cards, visible, gpu):
    cards(A100, H100, visible=visible)
    assert target.target_gpu("auto")[:2] == ((gpu, "detected") if gpu else ("h100", "assumed"))


def test_a_broken_driver_is_no_gpu(cards):
    cards("NVIDIA-SMI has failed")
    assert target.target_gpu("auto").origin == "assumed"


def test_an_amd_card_is_found(cards, tmp_path, monkeypatch):
    cards()
    (device := tmp_path / "card1/device").mkdir(parents=True)
    (device / "product_name").write_text("AMD Instinct MI300X OAM\n")
    monkeypatch.setattr(target, "AMD_CARDS", tmp_path)
    assert target.target_gpu("auto")[:2] == ("mi300x", "detected")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("card", "alike"),
    [
        (RTX_4090, "L40S"),
        ("NVIDIA L4, 8.9", "L40S"),
        ("NVIDIA H20, 9.0", "H100"),
        ("NVIDIA RTX A1000, 8.6", "A100"),
    ],
)
def test_a_gpu_that_is_not_modelled_is_one_doubt(wide, cards, engine, card, alike):
    cards(card)
    result, name = kvcalib.verify(wide, static=True, engine=engine), card.partition(",")[0]
    assert result.verdict == "UNCONFIRMED" and name in finding(result, "unmodelled-gpu").message
    taken_for = alike if engine == "vllm" else "H100"
    assert last_line(result).endswith(f"on {name} (detected), taken for {taken_for}")
    assert kvcalib.verify(wide, static=True, engine=engine, gpu="h100").ok


def test_apply_has_the_same_target(wide, cards, tmp_path):
    cards(RTX_4090)
    assert codes(kvcalib.apply(wide, wide, tmp_path / "here"), "doubt") == {"unmodelled-gpu"}
    assert kvcalib.apply(wide, wide, tmp_path / "named", gpu="h100").ok
    assert kvcalib.apply(wide, wide, tmp_path / "allowed", allow="unmodelled-gpu").ok


def test_calibrate_has_the_same_target_and_its_record_repeats_anywhere(tmp_path, cards, install):
    model = save_model(tmp_path / "base", head_dim=64)
    first = calibrated(model, tmp_path / "first")
    cards(RTX_4090)
    install("vllm", "0.24.0")
    again = calibrated(model, tmp_path / "again", recipe=first)
    assert written_scales(again) == written_scales(first)
    record = json.loads((again / "kvcalib.json").read_text())
    verdict = record.get("calibration", record)["verdict"]
    assert verdict["engines"]["vllm"]["version"] == "0.24.0" and "RTX 4090" in verdict["doubts"][0]
    assert str(tmp_path) not in json.dumps(record) + (again / "README.md").read_text()
