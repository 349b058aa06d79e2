"""Run the real SGLang on a CPU, in the environment that setup.sh builds."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# torch_native is the one backend that needs no compiled kernel. It never reads a layer's scales.
ON_CPU = ["--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"]
ON_CPU += ["--max-total-tokens", "8192"]


def _python():
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON does not name an interpreter that has SGLang")
    return python


def sglang_load(jobs):
    """What load.py answers to each."""
    lines = "\n".join(map(json.dumps, jobs))
    run = subprocess.run(
        [_python(), HERE / "load.py"], input=lines, text=True, capture_output=True, timeout=3600
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return list(map(json.loads, run.stdout.splitlines()))


def interpreter(file):
    """A script for --engine-python."""
    python = _python()
    words = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={HERE / 'on_cpu'}:{HERE}", python]
    file.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    file.chmod(0o755)
    return file
