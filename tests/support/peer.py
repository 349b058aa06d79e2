"""Scripts that import llm-compressor. It pins an older transformers than the tests use, so
KVCALIB_PEER_PATH gives the folders that hold it, as in PYTHONPATH."""

import os
import subprocess
import sys

import pytest

_PATH = os.environ.get("KVCALIB_PEER_PATH")
needs_peer = pytest.mark.skipif(not _PATH, reason="KVCALIB_PEER_PATH does not name llm-compressor")


def run_with_peer(script, argument, folder):
    environment = os.environ | {"PYTHONPATH": _PATH, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, argument]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run
