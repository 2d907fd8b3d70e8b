"""How the records of one call pass through pools without holding up those of any other.

An ordered pool makes each result wait for all earlier records. That would put every call behind a
stream whose reader is slow, and a call that a process makes behind that very process. So such a
call has a bypass: its records keep their order among themselves only.
"""

from contextvars import Context
from typing import Any
from weakref import finalize

from ...core.engine import Engine


class Bypass:
    """While it `is_full`, a process that has many results for the call must wait with the next."""

    __slots__ = ("_held", "is_at_limit", "is_full", "is_paced", "key", "orders")

    def __init__(self, key: int) -> None:
        self.key = key
        self.is_full = False
        self.is_at_limit = False  # so that even a process with other calls' records must wait
        self.is_paced = False  # by some pool, so that the stages after it need not wait
        self.orders: dict[object, Any] = {}  # by collector
        self._held: list[Any] = []

    def must_wait(self, outbox: Any) -> bool:
        """Whether the result in `outbox` must wait for the reader. A record's first never does."""
        if outbox.written_for != outbox.process.inbox.consumed:
            return False
        self.is_paced = True
        if self.is_full and not self.is_at_limit and outbox.process.has_others_than(self.key):
            return False  # They would wait too, and so would all whose results must follow theirs.
        return self.is_full

    def hold(self, outbox: Any) -> None:
        """Leave the result on its link, until `release`."""
        self._held.append(outbox)
        outbox.collector.held += 1
        outbox.process.set_aside()

    def release(self) -> None:
        """There may be room now, or a job is done."""
        held, self._held = self._held, []
        for outbox in held:
            outbox.collector.held -= 1
            outbox.queued = False
            outbox.wake()
            if outbox not in self._held:
                outbox.process.bring_back()


def bypasses_of(run: Engine) -> dict[int, Bypass]:
    """By the `id` of each call's context, which all the claims of its records carry."""
    return run.shared.setdefault(Bypass, {})  # type: ignore[no-any-return]


def new_bypass(run: Engine, context: Context) -> Bypass:
    bypasses = bypasses_of(run)
    bypasses[id(context)] = bypass = Bypass(id(context))
    finalize(context, bypasses.pop, id(context)).atexit = False
    return bypass
