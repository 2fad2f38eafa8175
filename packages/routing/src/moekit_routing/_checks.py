"""Checks of the arguments that are not tensors."""

MAX_EXPERTS = 4096  # a program holds a counter or a logit for each
MAX_SLOTS = 2**31 - 1  # slots and rows are numbered in int32


def check_int(name: str, value: int, low: int, high: int = MAX_SLOTS) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
