from typing import Any

from pipeflow.errors import Error
from pipeflow.locks._records import Attempt, Party, duration


class LockError(Error):
    """The base of this package's own errors."""


class LockTimeout(LockError, TimeoutError):
    """The wait for `path` ran out. `holders` had it; `ahead` were to be served first."""

    def __init__(
        self, path: str, waited: float, holders: tuple[Party, ...], ahead: tuple[Party, ...] = ()
    ) -> None:
        causes = [
            f"{verb} {', '.join(map(str, parties))}"
            for verb, parties in (("held by", holders), ("queued behind", ahead))
            if parties
        ]
        super().__init__(f"gave up on {path} after {duration(waited)}: {'; '.join(causes)}")
        self.path = path
        self.waited = waited
        self.holders = holders
        self.ahead = ahead

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.waited, self.holders, self.ahead)


class Deadlock(LockError, RuntimeError):
    """A wait could never end. `cycle` pairs each waiter with the holder that it waits for."""

    def __init__(self, cycle: tuple[tuple[Attempt, Attempt], ...], cure: str) -> None:
        steps = "; ".join(
            f"{waiter.program} (pid {waiter.pid}) wants {waiter.path}, "
            f"{'held' if holder.granted else 'awaited'} by {holder.party}"
            for waiter, holder in cycle
        )
        super().__init__(f"deadlock: {steps}. {cure}")
        self.cycle = cycle
        self._cure = cure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cycle, self._cure)


class TableError(LockError):
    """The control table cannot be read. Taking a lock never raises this."""
