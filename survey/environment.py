"""A virtual environment in which one release of an engine can load checkpoints without a GPU."""

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .loader import ORACLES

# Multimodal classes import torchvision, which does not import beside a CPU build of torch.
_TORCH = ("torch==2.14.1", "torchvision==0.29.1")
# Kernels and their compilers are never imported, and would bring a torch of their own.
_LEFT_OUT = re.compile(
    r"torch|triton|flash|nvidia|cuda|tilelang|tokenspeed|quack|humming|fastsafetensors|"
    r"instanttensor|pynvvideo|numba|setuptools|b12x|deep",
    re.IGNORECASE,
)
_REQUIREMENTS = "import importlib.metadata as m; print(*m.requires('vllm'), sep='\\n')"


def build_vllm(folder: Path, version: str, pins: Sequence[str]) -> Path:
    """Its interpreter. `pins` hold a dependency, such as transformers, to the release's time."""
    python = folder / "bin/python"
    if (folder / "ready").exists():
        return python
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *_TORCH], check=True)
    subprocess.run([*install, "--no-deps", f"vllm=={version}"], check=True)
    listed = subprocess.check_output([python, "-c", _REQUIREMENTS], text=True).splitlines()
    needed = [each for each in listed if "extra ==" not in each and not _LEFT_OUT.match(each)]
    subprocess.run([*install, *_TORCH, *needed, "scipy", "timm", *pins], check=True)
    (folder / "ready").touch()
    return python


def build_sglang(folder: Path) -> Path:
    """SGLang's loader runs here only on stand-ins, which are written for one release."""
    if not (folder / "ready").exists():
        subprocess.run(["sh", ORACLES / "sglang/setup.sh", folder], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"
