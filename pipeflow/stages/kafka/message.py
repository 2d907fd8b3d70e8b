"""A Kafka record with all that comes with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

T = TypeVar("T", default=Any)


@dataclass(slots=True)
class Message(Generic[T]):
    """What `kafkaread` writes with `envelope`. `kafkawrite` uses its value, key and headers.

    A tombstone's `value` is None. `timestamp` is in seconds since 1970.
    """

    value: T
    key: bytes | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    timestamp: float | None = None
