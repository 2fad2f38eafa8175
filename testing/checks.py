"""Comparisons that a real fault would break."""

import torch

# Error allowed in one rounding to the dtype, with room for the order of an fp32 sum.
TOLERANCE = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-19, torch.float64: 2**-45}


def assert_close(got, want, roundings=1):
    """Every element of `got` is within that many roundings of the higher-precision `want`.

    An element's error counts against its own size or the tensor's typical size, whichever is larger, so that neither
    small inputs nor one wrong row among many can hide. NaN never passes.
    """
    assert got.shape == want.shape, f"shape {list(got.shape)}, wanted {list(want.shape)}"
    limit = 1.05 * roundings * TOLERANCE[got.dtype]
    got, want = got.detach().double(), want.detach().to(got.device, torch.float64)
    typical = (want.square().sum() / want.count_nonzero().clamp(min=1)).sqrt()
    wrong = ~((got - want).abs() <= limit * want.abs().clamp(min=typical))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{wrong.sum()} of {wrong.numel()} are wrong; at {at}: {got[at]}, wanted {want[at]}")
