"""Checks of the arguments that are not tensors."""

MAX_SLOTS = 2**31 - 1  # slots and rows are numbered in int32


def check_int(name: str, value: int, low: int, high: int = MAX_SLOTS) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
