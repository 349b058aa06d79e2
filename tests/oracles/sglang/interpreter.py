"""Run the real SGLang on a CPU, in the environment that setup.sh builds."""

import os
import shlex
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# torch_native is the one backend that needs no compiled kernel. It never reads a layer's scales.
ON_CPU = ["--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"]
ON_CPU += ["--max-total-tokens", "8192"]


def interpreter(file):
    """A script for --engine-python."""
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON does not name an interpreter that has SGLang")
    words = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={HERE / 'on_cpu'}:{HERE}", python]
    file.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    file.chmod(0o755)
    return file
