"""What every `key` of a pool or a stage must be."""

from collections.abc import Hashable

from ..arguments import check_count
from ..graph.steps import is_async, is_pending


def check_key_function(key: object) -> None:
    if not callable(key) or is_async(key):
        raise TypeError(f"the key is a function of a record, and not async, but got {key!r}")


def check_per_key(per_key: int | None, key: object) -> None:
    if per_key is not None:
        check_count("per_key", per_key)
        if key is None:
            raise ValueError("per_key needs a key, such as the host of each record")


def check_key(value: Hashable, record: object) -> None:
    hash(value)
    # What `lambda record: find(record)` gives for an async `find` would never equal another key.
    if hasattr(value, "__await__") and is_pending(value, record):
        getattr(value, "close", bool)()
        raise TypeError("the key must be a plain function, not async")
