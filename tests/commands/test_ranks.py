"""Real processes under torchrun, over gloo."""

import json
import os
import subprocess
import sys

import pytest

import kvcalib
from tests.support.runs import write_rows, written_scales


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [
        *launcher,
        *rendezvous,
        "-m",
        "kvcalib",
        *map(str, arguments),
        "--device",
        "cpu",
        "--json",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)  # one object: only the first rank prints


def test_two_ranks_write_the_same_scales_as_one(tiny_llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [20 + row % 17 for row in range(90)])
    assert torchrun(
        "calibrate", tiny_llama, "-o", tmp_path / "two", "--data", data, "--samples", 80
    )["ok"]
    kvcalib.calibrate(
        tiny_llama, tmp_path / "one", data=data, samples=80, device="cpu", no_verify=True
    )
    assert written_scales(tmp_path / "two") == written_scales(tmp_path / "one")
    one, two = (
        json.loads((tmp_path / name / "kvcalib.json").read_text()) for name in ("one", "two")
    )
    for ours, theirs in zip(one["layers"], two["layers"], strict=True):
        for kind in "qkv":
            assert ours[f"{kind}_amax"] == pytest.approx(theirs[f"{kind}_amax"], rel=1e-5)


def test_two_ranks_measure_the_same_as_one(sound, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [64, 50, 30])
    two = torchrun("verify", sound, "--data", data)["quality"]
    one = kvcalib.verify(sound, data=data, device="cpu").quality
    assert two["tokens"] == one.tokens == sum(band["tokens"] for band in two["positions"])
    assert two["kl"] == pytest.approx(one.kl, rel=0.02)
    assert two["kl_interval"] == pytest.approx(one.kl_interval, rel=0.1)
