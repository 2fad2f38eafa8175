"""Checks of the arguments that are not tensors."""

MAX_EXPERTS = 4096  # a program holds a counter or a logit for each


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
