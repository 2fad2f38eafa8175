"""The comparison that every result passes before it is timed."""

import torch
from torch import Tensor

# Several times the error of a correct result, and far below that of a misplaced row or a missing term.
_TOLERANCE = {torch.float8_e4m3fn: 0.08, torch.bfloat16: 0.04, torch.float16: 0.005, torch.float32: 1e-4}


class WrongResult(Exception):
    """A result differs from its reference."""


def widen(tensor: Tensor) -> Tensor:
    """A detached copy in a higher precision, for a reference to work in. Integers stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(torch.float64 if tensor.dtype == torch.float32 else torch.float32)


@torch.no_grad()
def check(name: str, got: Tensor, want: Tensor, precision: torch.dtype | None = None) -> None:
    """Raise unless integers are equal, or each row is as close as work in `precision` (by default `got`'s) allows.

    A row's error counts against its own norm or the typical row's, whichever is larger.
    """
    if got.shape != want.shape:
        raise WrongResult(f"{name} has shape {list(got.shape)}, and its reference {list(want.shape)}")
    if got.is_floating_point():
        norms = want.norm(dim=-1)
        limits = _TOLERANCE[precision or got.dtype] * norms.clamp(min=norms.square().mean().sqrt())
        right = (got.to(want.dtype) - want).norm(dim=-1) <= limits
    else:
        right = got == want
    if not right.all():
        raise WrongResult(f"{name} differs from its reference in {(~right).sum()} of {right.numel()} rows")
