"""Foreseeing a route's throttle, so that mail waits for its rate in the spool.

Mail that a relay has claimed is listed as being sent, and no other relay can have it.
"""

import time
from collections import deque

from .routes import Rate

SOON = 0.5  # Seconds. Mail is claimed this far ahead, so that none of the rate is lost.


class Allowance:
    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._unspent = rate.messages
        self._renewals: deque[float] = deque()  # When each part that is spent comes back.
        self._coming: deque[float] = deque()  # Those that come back soon.

    def left(self) -> int:
        """How many more messages the throttle would let through soon."""
        now = time.monotonic()
        while self._renewals and self._renewals[0] <= now + SOON:
            self._coming.append(self._renewals.popleft())
        while self._coming and self._coming[0] <= now:
            self._coming.popleft()
            self._unspent += 1
        return self._unspent + len(self._coming)

    def spend(self) -> None:
        """One of those that are `left` has gone to the throttle."""
        passes = time.monotonic()
        if self._unspent:
            self._unspent -= 1
        else:
            passes = max(passes, self._coming.popleft())
        self._renewals.append(passes + self._rate.per)
