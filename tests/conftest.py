import pytest
import torch

from kvcalib.attention import kernel_for


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and kernel_for(torch.device("cuda")) == "triton":
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU with fp8 units"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
