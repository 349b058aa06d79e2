"""Work grows in step with the number of layers. It is counted, in lines run, and never timed."""

import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

import kvcalib
from kvcalib.runtime import shard_reader
from kvcalib.runtime.meta_model import rebuild_buffers
from testkit.depth import commands
from testkit.models.families import FAMILIES, runner_logits, save_family
from testkit.models.tiny import save_model
from tests.support.runs import calibrated, written_scales

pytestmark = pytest.mark.slow

SHALLOW, DEEP = 3, 12
WATCHED = tuple(str(Path(package.__file__).parent) for package in (kvcalib, transformers, torch.nn))


def lines_run(work):
    """By function, on every thread."""
    counts = Counter()

    def count(frame, event, _):
        counts[frame.f_code] += 1
        return count

    def enter(frame, event, _):
        return count if frame.f_code.co_filename.startswith(WATCHED) else None

    tracers = sys.gettrace(), threading.gettrace()
    sys.settrace(enter)
    threading.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(tracers[0])
        threading.settrace(tracers[1])
    return counts


def faster_than_linear(shallow, deep):
    """Four times the layers take 4 times the lines or, if quadratic, up to 16.

    The two models draw different findings, so some functions run for only one.
    """
    assert deep.total() > 1.5 * shallow.total()  # the counter sees the layers
    return {
        f"{code.co_filename}:{code.co_firstlineno} {code.co_name}": (shallow[code], lines)
        for code, lines in deep.items()
        if code in shallow and lines > 2 * DEEP / SHALLOW * max(shallow[code], 10)
    }


def test_no_step_of_any_command_outgrows_the_depth(tmp_path, monkeypatch):
    # The usual 32 are nearly all of the shallow model's tensors, leaving none for the next step.
    monkeypatch.setattr("kvcalib.checkpoint.fingerprint.SPREAD_SAMPLES", 2)
    for command in commands(tmp_path / "imports", 1).values():
        command()
    shallow, deep = (commands(tmp_path / str(depth), depth) for depth in (SHALLOW, DEEP))
    found = {
        name: faster_than_linear(lines_run(shallow[name]), lines_run(deep[name])) for name in deep
    }
    assert found == {name: {} for name in deep}


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_loading_experts_does_not_outgrow_the_depth(name, tmp_path):
    def counted(depth):
        model = save_family(tmp_path / str(depth), FAMILIES[name], num_hidden_layers=depth)
        return lines_run(lambda: runner_logits(model, [[1, 2, 3]]))

    assert not faster_than_linear(counted(SHALLOW), counted(DEEP))


def test_rebuilding_each_layers_buffers_does_not_outgrow_the_depth():
    def counted(depth):
        config = transformers.GPTNeoConfig(num_layers=depth, attention_types=[[["global"], depth]])
        config.max_position_embeddings = 8
        with torch.device("meta"):
            model = transformers.GPTNeoForCausalLM(config)
        counts = lines_run(lambda: rebuild_buffers(model, model.transformer, torch.device("cpu")))
        assert [buffer.device.type for buffer in model.buffers()] == ["cpu"] * depth
        return counts

    assert not faster_than_linear(counted(SHALLOW), counted(DEEP))


@pytest.fixture
def opened(monkeypatch):
    """safetensors parses a header in Rust, where no line is counted."""
    files, safe_open = [], shard_reader.safe_open
    monkeypatch.setattr(
        shard_reader, "safe_open", lambda f, *a: files.append(f) or safe_open(f, *a)
    )
    return files


def test_a_header_that_lists_every_layer_is_not_parsed_for_each(opened, tmp_path):
    calibrated(save_model(tmp_path / "model", num_hidden_layers=DEEP), tmp_path / "out")
    assert 1 <= len(opened) <= 2  # the first layer and the embeddings are read side by side


def test_large_layers_do_not_stay_mapped(opened, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", num_hidden_layers=4)
    expected = written_scales(calibrated(model, tmp_path / "small"))
    opened.clear()
    monkeypatch.setattr(shard_reader, "_MOST_MAPPED_BYTES", 1000)
    assert written_scales(calibrated(model, tmp_path / "large")) == expected
    assert len(opened) >= 4
