import pytest
import torch


@pytest.fixture(params=["kernel", "reference"])
def place(request):
    """The device of the kernels, and then that of the reference."""
    return request.getfixturevalue("device") if request.param == "kernel" else torch.device("cpu")
