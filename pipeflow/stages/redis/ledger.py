"""What a consumer owes Redis for each entry that it holds. Nothing here does I/O.

    fetched -> dealing -> in the pipeline -> finished           acknowledged
       ^                        |
       |                        +--> failed --> burials         dead-lettered
       +------- waiting <-----------------+---> releases        left for any consumer

An entry is in `held` and in exactly one of these places, until Redis confirms that it has left.

An attempt is counted in Redis before it is made, so one that kills the consumer counts too. But
a crash or a failed batch takes many entries with it, and one of them is to blame. They are only
*suspects*, and a suspect makes its last attempt alone.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Final, NamedTuple

from ...compose.calls.failures import Retry
from ...errors import StageError, Stalled, Unfinished
from ...log import Logger

log = Logger("pipeflow.redis")

MAX_REASON: Final = 1000
_RESTING: Final = Retry(delay=0.25, max_delay=30.0)


class Waiting(NamedTuple):
    due: float
    turn: int
    id: bytes
    suspect: bool


class Unreadable(Exception):
    """An entry cannot be made into a record."""

    permanent = True


class Ledger:
    def __init__(self, stream: str, field: bytes, retry: Retry) -> None:
        self.held: dict[bytes, int] = {}  # the attempts begun at each
        # Values by id, None if the field is missing. The garbage collector passes over such a dict.
        self.fetched: dict[bytes, bytes | None] = {}
        self.dealing: Iterator[tuple[bytes, bytes | None]] = iter(())
        self.finished: list[bytes] = []
        self.failed: list[tuple[bytes, BaseException]] = []
        self.waiting: list[Waiting] = []  # a heap
        self.burials: list[tuple[bytes, int, bytes]] = []
        self.releases: list[tuple[bytes, int]] = []
        self.resting_until = 0.0
        self.rests = 0  # in a row, with no success between
        self._stream = stream
        self._field = field
        self._retry = retry
        self._last = max(retry.attempts, 2)  # one shared failure never condemns an entry
        self._tried_alone: set[bytes] = set()
        self._turns = count()

    @property
    def quiet(self) -> bool:
        """Whether every entry that is held is only waiting."""
        return len(self.held) == len(self.waiting)

    # Coming in

    def receive(self, entries: list[Any]) -> None:
        """New entries. After losing its last writes, Redis may give us some that we hold."""
        field, held = self._field, self.held
        fresh = {
            id: fields[1] if fields[0] == field else self._value_in(fields)
            for id, fields in entries
            if id not in held
        }
        held |= dict.fromkeys(fresh, 1)
        self.fetched |= fresh

    def _value_in(self, fields: list[bytes]) -> bytes | None:
        return dict(zip(fields[::2], fields[1::2], strict=True)).get(self._field)

    def begin_dealing(self) -> None:
        self.dealing, self.fetched = iter(self.fetched.items()), {}

    def stop_dealing(self) -> None:
        """Take back what has not been dealt."""
        self.fetched = dict(self.dealing) | self.fetched

    def adopt(self, id: bytes, attempts: int) -> None:
        """An entry that another consumer, or an earlier run of this one, left pending."""
        if id not in self.held:
            self.held[id] = attempts
            if attempts >= self._last:
                self._bury(id, "its consumer died or fell silent while it was being tried")
            else:
                self._wait(id, 0, suspect=True)

    # Trying again

    def is_due(self, now: float) -> bool:
        return bool(self.waiting) and self.waiting[0].due <= now

    def goes_alone(self, entry: Waiting) -> bool:
        return entry.suspect and self.held[entry.id] + 1 >= self._last

    def pop_due(self, now: float, most: int) -> list[Waiting]:
        """The next entries to try, for `retried` or `put_back`; or the one that goes alone."""
        due: list[Waiting] = []
        while len(due) < most and self.is_due(now):
            if self.goes_alone(self.waiting[0]):
                return due or [heappop(self.waiting)]
            due.append(heappop(self.waiting))
        return due

    def put_back(self, due: list[Waiting]) -> None:
        for entry in due:
            heappush(self.waiting, entry)

    def retried(self, due: list[Waiting], entries: list[Any]) -> None:
        found = dict(entries)
        for entry in due:
            if fields := found.get(entry.id):
                if self.goes_alone(entry):
                    self._tried_alone.add(entry.id)
                self.held[entry.id] += 1
                self.fetched[entry.id] = self._value_in(fields)
            else:
                self.forget([entry.id])
        if deleted := sum(not fields for fields in found.values()):
            log.error(
                "pending entries were deleted from the stream before they could be finished",
                stream=self._stream,
                entries=deleted,
            )

    # Failing

    def judge(self, now: float, *, ending: bool) -> None:
        """Decide what becomes of each entry that has failed."""
        failed, self.failed = self.failed, []
        sharing = Counter(id(error) for _, error in failed)
        for entry, error in failed:
            cause = error
            while isinstance(cause, StageError) and cause.__cause__ is not None:
                cause = cause.__cause__
            if ending and isinstance(cause, Unfinished | Stalled):
                self._release_untried([entry])
            elif getattr(cause, "blameless", False):
                self._release_untried([entry])
                self._rest(now, cause)
            else:
                its_own = sharing[id(error)] == 1 and not isinstance(cause, Unfinished)
                alone = its_own or entry in self._tried_alone
                self._count_failure(entry, error, cause, now, alone=alone)

    def _count_failure(
        self, id: bytes, error: BaseException, cause: BaseException, now: float, *, alone: bool
    ) -> None:
        attempts = self.held[id]
        reason = str(error) if cause is not error else f"{type(error).__name__}: {error}"
        if alone and (attempts >= self._retry.attempts or getattr(cause, "permanent", False)):
            self._bury(id, reason)
            return
        self.held[id] = min(attempts, self._last - 1)
        self._wait(id, now + self._retry.pause(attempts), suspect=not alone)
        if alone:  # a shared error has been logged or raised by the stage that met it
            self._log("an entry failed, and will be tried again", id, reason)

    def _wait(self, id: bytes, due: float, *, suspect: bool) -> None:
        heappush(self.waiting, Waiting(due, next(self._turns), id, suspect))

    def _bury(self, id: bytes, reason: str) -> None:
        self.burials.append((id, self.held[id], reason[:MAX_REASON].encode(errors="replace")))
        self._log("an entry is being dead-lettered", id, reason)

    def _log(self, event: str, id: bytes, reason: str) -> None:
        facts = {"id": id.decode(), "attempts": self.held[id], "reason": reason[:MAX_REASON]}
        log.warning(event, stream=self._stream, **facts)

    def _rest(self, now: float, cause: BaseException) -> None:
        """The pipeline can finish nothing just now, so leave the work to consumers that can."""
        if now >= self.resting_until:
            self.rests += 1
            pause = _RESTING.pause(self.rests)
            self.resting_until = now + pause
            log.warning(
                "reading is paused", stream=self._stream, reason=str(cause), seconds=round(pause, 2)
            )
        self.release_unstarted()

    # Going out

    def release_unstarted(self) -> None:
        self.stop_dealing()
        self._release_untried(self.fetched)
        self.fetched.clear()

    def release_waiting(self) -> None:
        self.releases += ((entry.id, self.held[entry.id]) for entry in self.waiting)
        self.waiting.clear()

    def _release_untried(self, ids: Iterable[bytes]) -> None:
        self.releases += ((id, self.held[id] - 1) for id in ids)

    def yield_to_others(self, ids: set[bytes]) -> None:
        """Do not start what another consumer has claimed from us."""
        self.stop_dealing()
        self.forget(ids & self.fetched.keys())
        self.fetched = {id: value for id, value in self.fetched.items() if id not in ids}
        self.forget(entry.id for entry in self.waiting if entry.id in ids)
        self.waiting = [entry for entry in self.waiting if entry.id not in ids]
        heapify(self.waiting)

    def forget(self, ids: Iterable[bytes]) -> None:
        held = self.held
        for id in ids:
            del held[id]
        if self._tried_alone:
            self._tried_alone = {id for id in self._tried_alone if id in held}
