import pytest
import torch


@pytest.fixture(params=["kernels", "reference"])
def either(request):
    """Runs the test once on the kernels' device and once on the references'."""
    return request.getfixturevalue("device") if request.param == "kernels" else torch.device("cpu")
