"""What a relay does while the fault lies with the next hop, and not with any message.

If the hop cannot be reached, its whole route pauses. If it demands a login, that may be of some
senders only, so just the messages that it has refused are held back, and others are still tried.
In both cases one message goes out as a probe after each pause, and the pauses grow.
"""

import time

import pipeflow as pf
from pipeflow.extend import Logger

from .._errors import LoginDemanded, Unreachable
from .attempts import Tally

log = Logger("pipeflow.smtp")

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0


class HopBackoff:
    """`fault` is the hop's latest, or None while mail gets through."""

    def __init__(self, first_retry: float, route: str, tally: Tally) -> None:
        self.route, self.tally = route, tally
        self.fault: Unreachable | None = None
        first = min(FIRST_PAUSE, first_retry)
        self._pauses = pf.Retry(delay=first, max_delay=LONGEST_PAUSE, jitter=False)
        self._failures = 0
        self._until = 0.0

    @property
    def down(self) -> bool:
        """Whether no message at all could get through."""
        return self.fault is not None and not isinstance(self.fault, LoginDemanded)

    @property
    def pausing(self) -> bool:
        return time.monotonic() < self._until

    def failed(self, fault: Unreachable) -> bool:
        """Returns whether this begins a pause. The failures that follow within it count as one."""
        self.fault, self.tally.unreachable = fault, fault.text
        if self.pausing:
            return False
        self._failures += 1
        pause = self._pauses.pause(self._failures)
        self._until = time.monotonic() + pause
        log.warning(
            "the next hop is unreachable", route=self.route, reason=fault.text, retry_in=pause
        )
        return True

    def succeeded(self) -> None:
        if self.fault is not None:
            log.info("the next hop is back", route=self.route)
            self.fault = self.tally.unreachable = None
            self._failures, self._until = 0, 0.0

    def end_pause(self) -> None:
        self._until = 0.0
