"""Which keys a pool is working on, and the records that wait for their key's turn."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, Final

from ...core.receipts import Claim
from ..keys import check_key

NO_KEY: Final = object()
_PLAIN_KEYS: Final = frozenset([int, str, bytes, tuple])

Waiting = tuple[Any, Claim | None, Any]  # a record, a share of its claim, and the dealer's own note


class Turns:
    """At most `per_key` processes work on one key. A key that has none is forgotten.

    A process that has finished takes its key's next record, before any newer one. So the pool's
    oldest record never waits for a process.
    """

    __slots__ = ("_per_key", "_running", "count", "waiting")

    def __init__(self, per_key: int) -> None:
        self._per_key = per_key
        self._running: dict[Hashable, int] = {}
        self.waiting: dict[Hashable, deque[Waiting]] = {}
        self.count = 0  # of the records that wait

    def begin(self, key: Hashable, record: object) -> bool:
        """Count one more process on `key`, unless it has as many as it may."""
        running = self._running.get(key, 0)
        if running == self._per_key:
            return False
        if not running and type(key) not in _PLAIN_KEYS:
            check_key(key, record)
        self._running[key] = running + 1
        return True

    def wait(self, key: Hashable, record: Waiting) -> None:
        if key not in self.waiting:
            self.waiting[key] = deque()
        self.waiting[key].append(record)
        self.count += 1

    def next_of(self, key: Hashable) -> Waiting | None:
        """The record that a process is to take after one of this key; or None, if it is free."""
        if self.waiting and key in self.waiting:
            return self.remove(key, 0)
        if running := self._running.pop(key) - 1:
            self._running[key] = running
        return None

    def remove(self, key: Hashable, place: int) -> Waiting:
        records = self.waiting[key]
        record = records[place]
        del records[place]
        self.count -= 1
        if not records:
            del self.waiting[key]
        return record

    def claims(self) -> Iterator[Claim | None]:
        return (claim for records in self.waiting.values() for _, claim, _ in records)

    def clear(self) -> None:
        self.waiting.clear()
        self.count = 0
