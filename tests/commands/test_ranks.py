"""Real processes under torchrun, over gloo."""

import json
import os
import subprocess
import sys

import pytest

import kvcalib
from tests.support.runs import write_rows, written_scales

pytestmark = pytest.mark.slow


def torchrun(*arguments, program=("-m", "kvcalib")):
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
        *program,
        *map(str, arguments),
        "--device",
        "cpu",
        "--json",
        *("--allow", "nonsense-model", "--allow", "too-little-text"),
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


# A host with 1 GB free, whose second rank has a device that does not start.
ON_A_FAULTY_NODE = """
import json, os, sys
import torch
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import DeviceError
from kvcalib.options import VerifyOptions
from kvcalib.runtime import compute, offload
from kvcalib.runtime.ranks import joined
from kvcalib.runtime.start import starting_device

def start_device(_):
    if ranks.rank == 1:
        raise DeviceError("cuda:1 did not start")

def host_budget():
    cpu = compute.Compute(torch.device("cpu"), torch.float32)
    return offload.offload_budget(cpu, cpu.most_batch_tokens, ranks.local_size).host_bytes

def start():
    options = VerifyOptions(checkpoint=sys.argv[1], device="cpu")
    try:
        with starting_device(open_checkpoint(sys.argv[1]), options, ranks):
            pass
    except DeviceError as error:
        return str(error)

compute.start_device, offload.available_bytes = start_device, lambda: 10**9
with joined() as ranks:
    seen = {"budgets": ranks.gather(host_budget), "errors": ranks.gather(start)}
    threads = len(os.listdir("/proc/self/task"))
seen["threads_ended"] = threads - len(os.listdir("/proc/self/task"))
if ranks.leads:
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def faulty_node(tiny_llama, tmp_path_factory):
    script = tmp_path_factory.mktemp("node") / "node.py"
    script.write_text(ON_A_FAULTY_NODE)
    return torchrun(tiny_llama, program=[str(script)])


def test_the_ranks_of_a_node_share_half_its_free_memory(faulty_node):
    assert faulty_node["budgets"] == [250_000_000, 250_000_000]


def test_the_ranks_threads_end_with_the_job_though_the_ranks_are_still_held(faulty_node):
    assert faulty_node["threads_ended"] >= 2  # gloo's workers


def test_the_leader_hears_of_another_ranks_failed_device(faulty_node):
    assert faulty_node["errors"] == ["cuda:1 did not start"] * 2
