"""The writer, killed or out of space at each of its file operations in turn."""

import errno
import itertools
import os
import re
import shutil
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import kvcalib
from kvcalib.checkpoint import files as source_files
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.edit import with_scale_tensors
from kvcalib.checkpoint.write import (
    Draft,
    choose_destination,
    copier,
    reserved,
    staging,
    writer,
)
from kvcalib.commands.output import deliver
from kvcalib.engines.launch import Launch
from kvcalib.errors import CheckpointError, KvcalibError, OutputError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.options import OutputOptions, VerifyOptions
from testkit.models.checkpoints import base_model
from tests.checkpoint.folders import FIRST, SECOND, calibrated, contents, k_scale, lone
from tests.support import runs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

SYSTEM_CALLS = {
    *("open", "write", "writelines", "__exit__", "sendfile", "ioctl", "fsync", "flock"),
    *("mkdir", "link", "symlink", "rename", "replace", "chmod", "utime", "unlink", "rmdir"),
}
KILLED = 9


@contextmanager
def interrupted(step, fault):
    """Call `fault` before the `step`-th file operation from the first mkdir, source reads aside.

    The profiler sees every call into C, so the writer cannot use an operation by another route.
    """
    seen = []

    def watch(frame, event, function):
        if event == "call" and frame.f_code is staging._renameat2.__code__:
            name = "exchange"
        elif event == "c_call" and function.__name__ in SYSTEM_CALLS:
            owner = function.__module__ or type(function.__self__).__module__
            name = function.__name__ if owner in ("posix", "fcntl", "io", "_io") else None
        else:
            return
        reads = frame.f_code.co_filename == source_files.__file__ or (
            name == "open" and frame.f_back.f_code.co_filename == source_files.__file__
        )
        if name and not reads and (seen or name == "mkdir"):
            seen.append(name)
            if len(seen) == step:
                fault()

    sys.setprofile(watch)
    threading.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def kill_at(step, run):
    """Whether the run got as far as that step."""
    if not (child := os.fork()):
        try:
            with interrupted(step, lambda: os._exit(KILLED)):
                run()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED)
    return status == KILLED


def fill_disk_at(step, run):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with interrupted(step, full) as seen:
        try:
            run()
        except KvcalibError as error:
            assert "No space left" in str(error)
    return len(seen) >= step


@pytest.mark.parametrize("interrupt", [kill_at, fill_disk_at])
@pytest.mark.parametrize("mode", ["new", "force", "in-place"])
def test_the_output_is_as_before_or_complete(tmp_path, mode, interrupt):
    source, pristine, work = calibrated(tmp_path / "source", 0.5), tmp_path / "a", tmp_path / "b"
    calibrated(pristine / "model")
    if mode == "force":
        lone(pristine / "out")
    name = "model" if mode == "in-place" else "out"
    if mode != "new":
        (pristine / name / "notes").mkdir()
        (pristine / name / "notes/todo.txt").write_text("mine")
        (pristine / name / "latest").symlink_to("notes")
    model, output = work / "model", work / name

    def reset():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(pristine, work, symlinks=True)

    def run(force=mode == "force"):
        target = {"in_place": True} if mode == "in-place" else {"output": output, "force": force}
        assert k_scale(kvcalib.apply(source, model, **target)) == 0.5

    reset()
    before = contents(output)
    with interrupted(0, None) as operations:
        run()
    complete = contents(output)
    assert {"write", "fsync", "rename" if mode == "new" else "exchange"} <= set(operations)
    outcomes, recovered = [], []
    for step in itertools.count(1):
        reset()
        if not interrupt(step, run):
            break
        after = contents(output)
        assert after in (before, complete), (step, operations[step - 1])
        assert mode == "in-place" or contents(model) == contents(pristine / "model")
        outcomes.append(after == complete)
        # Many steps leave the same files, but for the staged folder's random name.
        state = {re.sub("[0-9a-f]{32}", "", path): data for path, data in contents(work).items()}
        if state not in recovered:
            run(force=mode == "force" or after == complete)
            assert contents(output) == complete
            assert {path.name for path in work.iterdir()} == {"model", name}
            recovered.append(state)
    assert len(outcomes) == len(operations) and set(outcomes) == {False, True}


def test_calibrate_that_fails_between_weights_and_config_leaves_nothing(tmp_path, monkeypatch):
    model, output = base_model("llama"), tmp_path / "deep/out"
    options = {"samples": 2, "max_length": 32, "no_verify": True, "device": "cpu"}
    before = contents(model)

    def full(document):
        assert any(output.parent.glob(".*/*/*.safetensors")) and not output.exists()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OutputError, match="No space left"):
        patch.setattr(writer, "encode_document", full)
        kvcalib.calibrate(model, output, **options)
    assert contents(tmp_path) == {} and contents(model) == before

    source = kvcalib.calibrate(model, tmp_path / "source", **options).output
    assert kill_at(20, lambda: kvcalib.apply(source, model, output))
    assert not output.exists() and any(output.parent.glob(".*/*/*.safetensors"))
    assert kvcalib.calibrate(model, output, **options).ok
    assert [path.name for path in output.parent.iterdir()] == ["out"]


@pytest.mark.parametrize("interrupt", [kill_at, fill_disk_at])
@pytest.mark.parametrize("failed", [False, True])
def test_scales_verdict_and_card_arrive_together_or_not_at_all(tmp_path, interrupt, failed):
    """calibrate's steps, less the model: the copy in the background, the check, and the swap."""
    model, old = calibrated(tmp_path / "model", 0.5), calibrated(tmp_path / "old")
    source, output = open_checkpoint(model), tmp_path / "out"
    result = kvcalib.verify(model, static=True, kv_cache_dtype="fp8_e5m2" if failed else None)
    edited, pristine = with_scale_tensors(source, []), contents(model)

    def run():
        destination = choose_destination(source.files, OutputOptions(output=output, force=True))
        draft = Draft(source, destination)
        with reserved(destination), draft.copying(edited):
            given = CheckInput(draft.write(edited, {}), Launch(), VerifyOptions(checkpoint=output))
            deliver(draft, given, result, {"command": "calibrate"}, "given a new verdict")

    shutil.copytree(old, output)
    run()
    before, complete, outcomes = contents(old), contents(output), set()
    assert (complete == before) == failed
    assert failed or (b"new verdict" in complete["README.md"] and FIRST in complete)
    for step in itertools.count(1):
        shutil.rmtree(output)
        shutil.rmtree(tmp_path / ".out.kvcalib-stage", ignore_errors=True)
        shutil.copytree(old, output)
        if not interrupt(step, run):
            break
        assert contents(output) in (before, complete) and contents(model) == pristine, step
        outcomes.add(contents(output) == before)
    assert outcomes == {True, failed}


def test_a_disk_that_fills_during_the_background_copy_is_named(tiny_llama, tmp_path, monkeypatch):
    def full(old, new):
        assert threading.current_thread() is not threading.main_thread()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(copier, "reflink", full)
    with pytest.raises(OutputError, match="No space left"):
        runs.calibrated(tiny_llama, tmp_path / "out")
    assert contents(tmp_path) == {}


def test_ctrl_c_removes_the_stage(tmp_path):
    def press():
        raise KeyboardInterrupt

    model = calibrated(tmp_path / "model")
    with interrupted(20, press), pytest.raises(KeyboardInterrupt):
        kvcalib.apply(model, model, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("force", [False, True])
def test_a_second_run_at_any_moment_never_mixes_with_the_first(tmp_path, force):
    sources = [calibrated(tmp_path / name, value) for name, value in (("a", 0.5), ("b", 0.125))]
    model, output, refusals = lone(tmp_path / "model"), tmp_path / "out", set()
    wholes = [contents(kvcalib.apply(d, model, tmp_path / f"{d.name}2").output) for d in sources]

    def second():
        try:
            kvcalib.apply(sources[1], model, output, force=force)
        except OutputError as error:
            refusals.add(str(error))

    for step in itertools.count(1):
        shutil.rmtree(output, ignore_errors=True)
        with interrupted(step, second) as seen, suppress(OutputError, CheckpointError):
            kvcalib.apply(sources[0], model, output, force=force)
        assert contents(output) in wholes, seen[step - 1]
        if len(seen) < step:
            break
    assert f"Another run is writing {output}." in refusals


def test_a_source_replaced_since_it_was_read_is_not_cut_at_its_old_offsets(tmp_path):
    model, other = calibrated(tmp_path / "model"), calibrated(tmp_path / "other", 0.5)
    with (
        interrupted(1, lambda: kvcalib.apply(other, model, in_place=True)),
        pytest.raises(CheckpointError, match="changed during this run"),
    ):
        kvcalib.apply(model, model, in_place=True)
    assert k_scale(kvcalib.verify(model, static=True)) == 0.5


def test_a_source_truncated_during_the_write_is_named(tmp_path):
    model = calibrated(tmp_path / "model")
    with (
        interrupted(10, lambda: os.truncate(model / SECOND, 900)),
        pytest.raises(CheckpointError, match=SECOND),
    ):
        kvcalib.apply(model, model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
