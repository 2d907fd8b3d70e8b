"""The waits between a stage's attempts: its own, and those that a service asks for.

When a service names a wait, it holds back all of the stage's calls; or, behind a throttle with a
key, those of that key. Afterwards the record that was refused first goes first. While the service
takes some of those that it refused, the others are only waiting their turn, and lose no attempt.
So no good record fails because it kept losing a race, and in an outage each fails as usual.
"""

from collections.abc import Hashable
from itertools import count
from math import inf
from typing import Any, Final

from ...core.io import IO
from ...core.tallies import Tally
from ...core.waiting import Bell
from ...graph.graph import Node
from ...log import Logger, RareWarnings
from ..enclosing import shared
from .allowances import spend_together
from .failures import Retry
from .throttle import ThrottlesBefore

HEAD_START: Final = 0.05  # seconds, of the first call after a wait over the others
_NOTICEABLE: Final = 0.001  # seconds
_LONG_WAIT: Final = 60.0  # seconds, from which a user would wonder

_warnings: Final = RareWarnings(Logger("pipeflow"))
_tickets: Final = count()


class _Refusals:
    """The records that a service has refused with a wait, and that are not yet finished."""

    def __init__(self) -> None:
        self.until = -inf
        self.members = 0
        self.waiting: set[int] = set()  # their tickets
        self.has_sent_first = False  # since the latest refusal
        self.firsts_under_way = 0
        self.recovered = 0  # how many have succeeded


class _Shared:
    """What all the processes of one stage know."""

    def __init__(self) -> None:
        self.closed_until = 0.0  # for first attempts, unless 0
        self.quickest = inf  # of the calls that have succeeded, in seconds
        self.first_success = inf
        self.refusals: dict[Hashable, _Refusals] = {}


class Retrying:
    """One running stage's."""

    def __init__(self, io: IO[Any, Any], node: Node, retry: Retry, key: Hashable) -> None:
        """The copies of the stage know each other by `key`."""
        self.io, self.retry = io, retry
        self.shared = shared(io, (Retrying, key), _Shared)
        self.throttles = ThrottlesBefore(io, node)
        self._bell = Bell()

    def note_duration(self, record: Any, began: float) -> None:
        """A call has succeeded. Whatever it took beyond the quickest may have been on its way."""
        state, now = self.shared, self.io.now()
        if began < state.first_success:  # These also open the connections.
            state.first_success = min(state.first_success, now)
            self.throttles.note_late(record, began, now - began, is_first=True)
        elif (late := now - began - state.quickest) > _NOTICEABLE:
            self.throttles.note_late(record, began, late, is_first=False)
        state.quickest = min(state.quickest, now - began)

    async def wait_until_open(self) -> None:
        """Before a first attempt."""
        while self.shared.closed_until > self.io.now():
            await self.sleep_until(self.shared.closed_until)
        self.shared.closed_until = 0.0

    async def sleep_until(self, due: float) -> None:
        io = self.io
        await io.wait(self._bell, max(0, due - io.now()))  # even for no time, to see a cancellation
        while io.now() < due:
            await io.wait(self._bell, due - io.now())


class Attempts:
    """Those on one record, or one batch, from its first failure. Call `end` afterwards."""

    def __init__(self, retrying: Retrying | None, tally: Tally) -> None:
        self.made = 1
        self._retrying, self._tally = retrying, tally
        self._counted = 1  # against the limit
        self._asked: float | None = None  # the wait that the latest refusal named
        self._ticket = next(_tickets)
        self._key: Hashable = None
        self._refusals: _Refusals | None = None
        self._recovered_before = 0
        self._was_first = self._is_excused = self._is_retrying = False

    @property
    def is_refused(self) -> bool:
        """Whether the latest error named a wait, and so says nothing about the records."""
        return self._asked is not None

    def allow(self, error: Exception, records: list[Any], age: float = 0.0) -> bool:
        """Whether to try again after `error`, which the latest attempt met `age` seconds ago."""
        if self._retrying is None or not (retry := self._retrying.retry).accepts(error):
            return False
        if (asked := retry.asked_wait(error)) is not None:
            self._is_excused = self._is_only_waiting_its_turn()
            self._asked = max(self._asked or 0, asked)
            self._hold_back(asked - age, records)
        return self._is_excused or self._counted < retry.attempts

    def _is_only_waiting_its_turn(self) -> bool:
        if (refusals := self._refusals) is None or self._was_first or self.made == 1:
            return False
        return refusals.firsts_under_way > 0 or refusals.recovered > self._recovered_before

    def _hold_back(self, seconds: float, records: list[Any]) -> None:
        retrying = self._retrying
        assert retrying is not None
        if seconds >= _LONG_WAIT:
            _warnings.warn("calls are held back, as the service asks", seconds=round(seconds))
        charges, until = retrying.throttles.charges(records), retrying.io.now() + seconds
        keyed = [(meter, charge) for meter, charge in charges if meter.rate.key is not None]
        for meter, (key, _) in keyed or charges:
            meter.close_for(key, seconds + HEAD_START)
        if not keyed:
            retrying.shared.closed_until = max(retrying.shared.closed_until, until + HEAD_START)
        if self._refusals is None:
            self._key = tuple([key for _, (key, _) in keyed])
            self._refusals = retrying.shared.refusals.setdefault(self._key, _Refusals())
            self._refusals.members += 1
        self._refusals.until = max(self._refusals.until, until)
        self._refusals.has_sent_first = False

    async def pause(self, records: list[Any], age: float = 0.0) -> None:
        """Wait before the next attempt, and for the throttles that it must pass."""
        retrying = self._retrying
        assert retrying is not None
        self._end_call()
        self._tally.retries += 1
        if not self._is_retrying:
            self._is_retrying = True
            self._tally.retrying += 1
        if self._asked is None:
            seconds = retrying.retry.pause(self._counted) - age
            await retrying.sleep_until(retrying.io.now() + seconds)
            await retrying.wait_until_open()
        else:
            await self._wait_in_line(retrying)
        await spend_together(retrying.throttles.charges(records), is_urgent=self._was_first)
        self.made += 1
        self._counted += not self._is_excused
        self._asked, self._is_excused = None, False

    async def _wait_in_line(self, retrying: Retrying) -> None:
        refusals, now = self._refusals, retrying.io.now
        assert refusals is not None
        self._recovered_before = refusals.recovered
        refusals.waiting.add(self._ticket)
        try:
            await retrying.sleep_until(refusals.until)
            while now() < refusals.until + HEAD_START:
                if now() < refusals.until:
                    await retrying.sleep_until(refusals.until)
                elif refusals.has_sent_first or self._ticket != min(refusals.waiting):
                    await retrying.sleep_until(refusals.until + HEAD_START)
                else:
                    break
            if not refusals.has_sent_first and self._ticket == min(refusals.waiting):
                refusals.has_sent_first = self._was_first = True
                refusals.firsts_under_way += 1
        finally:
            refusals.waiting.remove(self._ticket)

    def _end_call(self) -> None:
        if self._was_first and self._refusals is not None:
            self._refusals.firsts_under_way -= 1
        self._was_first = False

    def end(self, *, has_succeeded: bool) -> None:
        self._end_call()
        self._tally.retrying -= self._is_retrying
        if (refusals := self._refusals) is not None and self._retrying is not None:
            refusals.recovered += has_succeeded
            refusals.members -= 1
            if not refusals.members:
                del self._retrying.shared.refusals[self._key]
