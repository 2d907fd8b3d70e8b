"""The `key` of a Python stage."""

from collections.abc import Callable, Hashable
from typing import Any

from ...extend import Flow, named
from ...extend.functions import check_key, check_key_function
from .functions import map, name_of

Key = Callable[[Any], Hashable]


def keyed(key: Key) -> Flow[Any, tuple[Hashable, Any]]:
    """Pair each record with its key.

    This is a stage of its own, so that in a service a key that fails takes with it nothing that
    the next stage keeps.
    """
    check_key_function(key)

    def pair(record: Any) -> tuple[Hashable, Any]:
        value = key(record)
        if type(value) is not str and type(value) is not int:
            check_key(value, record)
        return value, record

    return named(map(pair), f"key({name_of(key)})")
