"""Checks of arguments. The wrong kind of value is a `TypeError`, a wrong value a `ValueError`."""

from math import inf
from numbers import Real


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    is_whole = isinstance(value, int) and not isinstance(value, bool)
    if not is_whole or value < least:  # type: ignore[operator]
        kind = ValueError if is_whole else TypeError
        raise kind(f"{name} is a whole number of at least {least}, not {value!r}")


def check_seconds(
    name: str, value: object, *, may_be_zero: bool = True, may_be_endless: bool = False
) -> None:
    """Refuse anything but a length of time."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is a number of seconds, not {value!r}")
    if not (float(value) > 0 or (value == 0 and may_be_zero)) or (
        value == inf and not may_be_endless
    ):
        least = "of at least 0" if may_be_zero else "above 0"
        raise ValueError(f"{name} is a number of seconds {least}, not {value!r}")


def check_choice(name: str, value: object, *choices: object) -> None:
    """Refuse anything but one of `choices`."""
    if value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices if choice is not None)
        raise ValueError(f"{name} is {listed}, not {value!r}")
