import os

import pytest
import torch

from kvcalib.attention import kernel_for
from kvcalib.calibration.edits import fit
from kvcalib.engines import target
from testkit.models.tiny import save_model
from tests.support.runs import calibrated


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and kernel_for(torch.device("cuda")) == "triton":
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU with fp8 units"))


@pytest.fixture(scope="session", autouse=True)
def bare_machine(tmp_path_factory):
    """A verdict's target is the same wherever the tests run: no GPU and no engine is detected."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "nvidia-smi").write_text("#!/bin/sh\n")
    (folder / "nvidia-smi").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)  # for child processes too
        patch.setattr(target, "AMD_CARDS", folder)
        patch.setattr(target, "PACKAGES", dict.fromkeys(target.PACKAGES, "no-engine"))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared: copy it before changing it."""
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def sound(tiny_llama, tmp_path_factory):
    """`tiny_llama`, calibrated. Shared too."""
    return calibrated(tiny_llama, tmp_path_factory.mktemp("sound") / "out")


@pytest.fixture
def quick_fit(monkeypatch):
    """For tests of what surrounds a fit, not of how good it is."""
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(fit.EFFORT, device, fit.Effort(steps=30, scores=1 << 16))
