"""A value as text that is the same in every run, which `repr` and `pickle` do not promise.

A checkpoint stores these forms, or their checksums, so none of them may ever change.
"""

import json
import sys
from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from os import PathLike, fsdecode
from types import BuiltinFunctionType, CoroutineType, FunctionType
from typing import Any, Final
from uuid import UUID

_AS_TEXT: Final = date, time, timedelta, Decimal, Fraction, complex, range, UUID
_LARGEST: Final = 2**63  # of SQLite's integers


def form_of(value: object) -> str:
    """Raises `TypeError` for a value that has no state to show, such as a socket."""
    try:
        try:
            return _encode(value)
        except TypeError:  # the keys of a dict may be of kinds that JSON cannot sort or hold
            return _encode(_with_text_keys(value))
    except (ValueError, RecursionError) as error:
        raise TypeError(f"it holds itself, or is too large ({error})") from None


def stored_key(key: object) -> str | int:
    """A record's key as the database has it."""
    if type(key) is int and -_LARGEST <= key < _LARGEST:
        return key
    if isinstance(key, PathLike):
        key = fsdecode(key)
    if type(key) is str and key.isascii() and key.isprintable():
        return key
    if isinstance(key, str | int) and type(key) not in (str, int):
        return stored_key(str.__str__(key) if isinstance(key, str) else int.__int__(key))
    if not _is_key(key):
        if isinstance(key, CoroutineType):
            key.close()
        raise TypeError(
            "the key of a checkpoint is text, bytes, a number, a path, a UUID, a date or a tuple "
            f"of those, and not a {type(key).__name__}"
        )
    return "\x01" + form_of(key)


def _is_key(key: object) -> bool:
    if isinstance(key, tuple):
        return all(item is None or _is_key(item) for item in key)
    return isinstance(key, (str, bytes, int, float, PathLike, *_AS_TEXT))


def _parts(value: Any) -> object:
    """What JSON can hold in place of a value that it cannot."""
    kind = type(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value.hex()}
    if isinstance(value, PathLike):
        return fsdecode(value)
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, type) or _is_named_function(value):
        return value.__qualname__
    if isinstance(value, Set):
        return sorted(map(form_of, value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if is_dataclass(kind):
        names = (field.name for field in fields(kind) if field.compare)
        return [kind.__qualname__, {name: getattr(value, name) for name in names}]
    # What pickle would keep, less the function that rebuilds it.
    try:
        arguments, state, items, pairs = [*value.__reduce_ex__(2), None, None, None][1:5]
    except Exception as error:
        raise TypeError(f"a {kind.__name__} has no state to compare ({error})") from None
    if kind is object:
        raise TypeError("a bare object has no state to compare")
    return [arguments, state, list(items or ()), list(pairs or ())]


def _is_named_function(value: object) -> bool:
    """Whether its name says which it is. Many lambdas, closures or bound methods share one."""
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _with_text_keys(value: Any) -> object:
    if isinstance(value, dict):
        return {form_of(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_text_keys, value))
    if value is None or isinstance(value, str | int | float):
        return value
    return _with_text_keys(_parts(value))


_encode: Final = json.JSONEncoder(
    sort_keys=True, check_circular=False, separators=(",", ":"), default=_parts
).encode
