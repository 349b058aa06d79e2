"""The real vLLM, as the oracle for kvcalib's predictions.

setup.sh and load.py run its loader on a CPU, and the functions here call them. pack.sh and
unpack.sh take the whole engine to a GPU host. tests/fixtures/vllm/ has a real server's replies.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest


def loader_command():
    """Skips the test where the loader is not at hand."""
    python = os.environ.get("KVCALIB_VLLM_PYTHON")
    if not python:
        pytest.skip("KVCALIB_VLLM_PYTHON does not name an interpreter that has vLLM")
    return [python, str(Path(__file__).with_name("load.py"))]


def environment_of(older):
    """In which the loader's interpreter imports that release, or the newest if it is None."""
    folder = Path(loader_command()[0]).parents[1] / "older"
    return os.environ | ({"PYTHONPATH": str(folder / older)} if older else {})


def builds_multimodal():
    """vLLM's multimodal classes import torchvision, which the loader does not otherwise need."""
    probe = [loader_command()[0], "-c", "import torchvision"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def vllm_load(folders, kv_cache_dtype="auto", tp=1, dtype="auto", older=None):
    """One report a folder: `loaded`, `error`, `kv_cache_dtype`, `layers` by module name, and with
    several ranks `layers_by_rank`. Start-up is slow, so pass many folders at once."""
    folders = [str(folder) for folder in folders]
    flags = ["--kv-cache-dtype", kv_cache_dtype, "--dtype", dtype]
    command = [*loader_command(), *flags, "--tensor-parallel-size", str(tp), *folders]
    run = subprocess.run(command, env=environment_of(older), capture_output=True, text=True)
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert [report["checkpoint"] for report in reports] == folders, run.stderr[-4000:]
    return reports


def vllm_errors(lines, *options):
    """What `vllm serve` raises, or None, for each list of a folder and a launch line's words."""
    command = [loader_command()[0], Path(__file__).with_name("parse.py"), *options]
    jobs = "".join(f"{json.dumps(list(map(str, words)))}\n" for words in lines)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    run = subprocess.run(command, input=jobs, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    return [json.loads(line) for line in run.stdout.splitlines()]
