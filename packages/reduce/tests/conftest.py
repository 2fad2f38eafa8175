"""Fixtures for the tests of reduce, permute and routing. The last two link to this file."""

import pytest
import torch


@pytest.fixture(params=["kernels", "reference"])
def place(request):
    """Runs the test once on the kernels' device and once on the references'."""
    return request.getfixturevalue("device") if request.param == "kernels" else torch.device("cpu")


@pytest.fixture
def put(place):
    """Copies a tensor to `place`: "dense", or as a view that is unaligned and "sliced", or also "transposed".

    A view's strides are 1 or odd whatever its shape, so that Triton compiles one kernel for each layout.
    """

    def copy(tensor, layout):
        if tensor is None:
            return None
        if layout == "dense":
            return tensor.detach().to(place, copy=True)
        dims = range(tensor.ndim) if layout == "transposed" else reversed(range(tensor.ndim))
        strides, step = [0] * tensor.ndim, 3 if tensor.ndim == 1 and layout == "transposed" else 1
        for dim in dims:
            strides[dim], step = step, step * (tensor.shape[dim] + 2 | 1)
        memory = torch.full((step + 1, tensor.itemsize), 255, dtype=torch.uint8, device=place)  # NaN, or -1
        return memory.view(tensor.dtype).as_strided(tensor.shape, strides, 1).copy_(tensor.detach())

    return copy
