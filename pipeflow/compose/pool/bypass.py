"""How the records of one call pass through pools without holding up those of any other.

An ordered pool makes each result wait for all earlier records. That would put every call behind a
stream whose reader is slow, and a call that a process makes behind that very process. So such a
call has a bypass: its records keep their order among themselves only.
"""

from collections import defaultdict, deque
from typing import Any

from ...core.receipts import Claim
from ...core.run import Run


class Bypass:
    """While it `is_full`, a process that has many results for the call must wait with the next."""

    __slots__ = ("_first", "_held", "_jobs", "is_full", "is_paced")

    def __init__(self) -> None:
        self.is_full = False
        self.is_paced = False  # by some pool, so that the stages after it need not wait
        self._jobs: defaultdict[object, deque[Claim]] = defaultdict(deque)  # by collector
        self._first: Claim | None = None  # a job whose turn is known to have come
        self._held: list[Any] = []

    def add(self, collector: object, job: Claim) -> None:
        self._unfinished(collector).append(job)

    def _unfinished(self, collector: object) -> deque[Claim]:
        jobs = self._jobs[collector]
        while jobs and not jobs[0]._count:
            jobs.popleft()
        return jobs

    def holds_back(self, outbox: Any, job: Claim | None) -> bool:
        """Whether the result in `outbox` must stay there. If so, the outbox is woken later."""
        if outbox.written_for == outbox.inbox.consumed:  # not the first result of its record
            self.is_paced = True
            must_wait = self.is_full
        else:
            must_wait = False
        if job is not self._first and job in (jobs := self._unfinished(outbox.collector)):
            self._first = jobs[0]
            must_wait = must_wait or job is not jobs[0]
        if must_wait:
            self._held.append(outbox)
            outbox.collector.held += 1
        else:
            outbox.written_for = outbox.inbox.consumed
        return must_wait

    def release(self) -> None:
        """There may be room now, or a job is done."""
        held, self._held = self._held, []
        for outbox in held:
            outbox.collector.held -= 1
            outbox.queued = False
            outbox.wake()


def bypasses_of(run: Run) -> dict[int, Bypass]:
    """By the `id` of each call's context, which all the claims of its records carry."""
    return run.shared.setdefault(Bypass, {})  # type: ignore[no-any-return]
