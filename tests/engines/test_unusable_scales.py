"""Scales that load, or seem to, and that no engine can serve."""

import pytest
import torch

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from testkit.models import checkpoints as ck
from tests.support.runs import calibrated, codes, finding

LAST = "model.layers.1.self_attn"


def affine(folder):
    biases = {f"{LAST}.{x}_proj.{x}_bias": torch.full((1, 2, 1, 32), 0.5) for x in "kv"}
    scales = ck.sound_scales(name="projection") | biases
    return ck.make_checkpoint(folder, form="modelopt", scales=scales)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("value", [1e-38, 1e-39, 1e-22, 1e22, 3e38])
def test_a_scale_beyond_the_engines_arithmetic_is_an_error(tmp_path, engine, value):
    folder = ck.make_checkpoint(tmp_path / "m", scales=dict.fromkeys(ck.sound_scales(), (value,)))
    assert codes(kvcalib.verify(folder, static=True, engine=engine)) == {"invalid-scale"}


def test_the_smallest_scale_that_calibration_writes_is_usable(tmp_path):
    folder = ck.make_checkpoint(tmp_path / "m", scales=dict.fromkeys(ck.sound_scales(), (2**-24,)))
    assert kvcalib.verify(folder, static=True).ok


@pytest.mark.parametrize(("engine", "starts"), [("vllm", False), ("sglang", True)])
def test_an_affine_cache_fails_whether_or_not_the_engine_starts(tmp_path, engine, starts):
    result = kvcalib.verify(affine(tmp_path / "m"), static=True, engine=engine)
    assert not result.ok and result.engines[engine].loads is starts
    named = {f.message.split()[0] for f in result.findings if f.code == "other-cache-format"}
    assert named == {"k_proj.k_bias", "v_proj.v_bias"}
    assert starts or "k_proj.k_bias" in finding(result, "load-failure").message
    assert all("kvcalib calibrate" in f.fix for f in result.findings if f.severity == "error")


def test_a_zero_point_other_than_zero_is_an_affine_cache(tmp_path):
    for value, faults in ((0.0, set()), (3.0, {"other-cache-format"})):
        scales = ck.sound_scales() | {f"{LAST}.k_zero_point": [value]}
        folder = ck.make_checkpoint(tmp_path / str(value), scales=scales)
        assert codes(kvcalib.verify(folder, static=True)) == faults


def test_calibrating_an_affine_checkpoint_removes_its_biases(tmp_path):
    output = calibrated(affine(tmp_path / "m"), tmp_path / "out")
    shards = open_checkpoint(output).shards.values()
    assert not [tensor for shard in shards for tensor in shard if tensor.name.endswith("_bias")]
    assert kvcalib.verify(output, static=True).ok
