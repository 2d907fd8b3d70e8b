"""Checks of arguments. The wrong kind of value is a `TypeError`, a wrong value a `ValueError`."""

from math import inf
from numbers import Real


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    is_whole = isinstance(value, int) and not isinstance(value, bool)
    if not is_whole or value < least:  # type: ignore[operator]
        kind = ValueError if is_whole else TypeError
        raise kind(f"{name} is a whole number of at least {least}, not {value!r}")


def check_seconds(name: str, value: object, *, may_be_zero: bool = True) -> None:
    """Refuse anything but a finite length of time."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is a number of seconds, not {value!r}")
    if not 0 <= float(value) < inf or not (value or may_be_zero):
        least = "of 0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{name} is a number of seconds {least}, not {value!r}")
