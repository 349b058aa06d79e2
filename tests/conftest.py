import os
from functools import cache

import pytest
import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url

from kvcalib.attention import kernel_for
from kvcalib.calibration.edits import find, fit
from kvcalib.engines import target
from testkit.models.tiny import save_model
from tests.support.runs import calibrated


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier, `-m "not slow"`, needs nothing beyond the install."""
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_fp8_gpu():
        pytest.skip("needs a CUDA GPU with fp8 units")
    if item.get_closest_marker("hub") and not os.environ.get("CI") and not hub_answers():
        pytest.skip("needs the Hugging Face Hub, which cannot be reached")


@cache
def has_fp8_gpu():
    return torch.cuda.is_available() and kernel_for(torch.device("cuda")) == "triton"


@cache
def hub_answers():
    try:
        get_hf_file_metadata(hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"))
    except Exception:  # the hub's client raises its own errors, and those of its HTTP library
        return False
    return True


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


@pytest.fixture
def fit_trials():
    """A check that fails on its KL tries a fit, as it does for users."""


@pytest.fixture(autouse=True)
def _no_fit_trials(request, monkeypatch):
    """Many tests fail a check on purpose, and each trial takes seconds."""
    if "fit_trials" not in request.fixturenames:
        monkeypatch.setattr("kvcalib.evaluation.fit_advice._may_gain", lambda launch: False)


@pytest.fixture
def kept_edits(monkeypatch):
    """Random weights have nothing to gain, so a layer would as often as not keep its own."""
    real = find._gains_once_stored
    monkeypatch.setattr(find, "_gains_once_stored", lambda *args: real(*args) or True)
