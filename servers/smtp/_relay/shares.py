"""How a route's connections are shared among its destinations, so that none holds up another.

A destination that has been quick may use them all. One that is not known yet may use half. Those
that have been slow have one key in the pool, and so between them always leave a connection free.
`load.py` has what happens when deliveries that nobody knew to be slow take every connection.
"""

from collections.abc import Hashable
from typing import Any, Literal

import pipeflow as pf

from .._message import Message

PROCESSES = 8
MAX_PROCESSES = 64  # Each is a connection to a server that is not ours.
MAX_AUTO_PROCESSES = 100
SLOW = 1.5  # Seconds for one delivery.
SPARES = 8  # Connections beyond a number of `processes`, for mail that a stall would hold up.
RESERVE = 8  # Beyond those, for mail that is unlikely to stall as they have.
_REMEMBERED = 50_000
_UNLIMITED = 1 << 30
_SLOW_KEY = "slow destinations"

Processes = int | Literal["auto"] | None


class Shares:
    """With None for `processes`, slow mail is not counted against the usual number."""

    def __init__(self, processes: Processes) -> None:
        self.slow: set[str] = set()
        self._quick: set[str] = set()
        self._processes = processes
        size = MAX_AUTO_PROCESSES if processes == "auto" else processes or PROCESSES
        self.for_prompt = size if processes is None else _UNLIMITED
        self.connections = MAX_PROCESSES if processes is None else size
        self.spares = SPARES if isinstance(processes, int) and processes > 1 else 0
        self.reserve = RESERVE if self.spares or processes is None else 0
        self.for_slow = size if processes is None else max(size - 1, 1)
        self._for_unknown = max(size // 2, 2)  # So that one stuck message holds up no other.
        self.put_off: set[str] = set()  # Ids of messages that are slow, whatever their domains are.
        self.going_slowly: set[int] = set()  # The `id()` of each message that has the slow key.
        self.slow_window = 4 * size  # How much slow mail may be out of the spool.

    def pool(self, process: pf.Flow[Message, Any], *, keyed: bool) -> pf.Flow[Message, Any]:
        options: dict[str, Any] = {"key": self.key, "per_key": self.for_slow} if keyed else {}
        if self._processes == "auto":
            options |= {"max_processes": MAX_AUTO_PROCESSES, "patience": SLOW if keyed else None}
        elif keyed:  # The route's queue decides when it grows.
            options["max_processes"] = self.connections + self.spares + self.reserve
        size = self._processes or PROCESSES
        return pf.pool(process, size, ordered=False, on_error="isolate", **options)

    def key(self, message: Message) -> Hashable:
        return _SLOW_KEY if id(message) in self.going_slowly else message.id

    def limit(self, destination: str) -> int:
        """How many of a destination's messages may be in the pool."""
        if destination in self._quick:
            return self.for_prompt
        return self.for_slow if destination in self.slow else self._for_unknown

    def is_quick(self, destination: str) -> bool:
        return destination in self._quick

    def note(self, destination: str, seconds: float) -> None:
        """A delivery has taken so long."""
        if seconds < SLOW:
            if destination not in self._quick:
                _move(destination, self.slow, self._quick)
        elif destination not in self.slow:
            _move(destination, self._quick, self.slow)
            # Any of several domains may be to blame. Each will travel alone, until it is cleared.
            self.slow.update(name for name in destination.split() if name not in self._quick)


def _move(name: str, old: set[str], new: set[str]) -> None:
    if len(new) >= _REMEMBERED:
        new.clear()
    old.discard(name)
    new.add(name)
