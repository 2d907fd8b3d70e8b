"""Telling a bad message from an outage. Nothing here does I/O.

Each time that a message is written, it takes the next *turn*. One that fails is singled out if a
later turn than its first has succeeded: the pipeline worked, and it did not. Until then it is
*in doubt*. Many messages in doubt are an outage, which lasts until a later turn succeeds.
Of a few, only their errors can tell. If those do not, one message is bad and two are an outage.
"""

from dataclasses import dataclass, field
from time import monotonic
from typing import Final, NamedTuple

from .subscription import Id
from .symptoms import is_about_a_service, is_about_data, is_lost_connection

# So many in a row are not bad luck, even if half of all messages are bad.
OUTAGE_FAILURES: Final = 10


class FirstFailure(NamedTuple):
    turn: int
    attempts_before: int


@dataclass(eq=False)
class Outage:
    turn: int  # a success after this one ends it
    reason: str
    pauses: int = 0
    began: float = field(default_factory=monotonic)


class Health:
    def __init__(self) -> None:
        self.turn = 0
        self.last_success = 0
        self.outage: Outage | None = None
        self.first_failures: dict[Id, FirstFailure] = {}
        self._in_doubt: dict[Id, int] = {}
        self._unexplained: dict[Id, int] = {}  # the latest two whose errors were not about data
        self._sifted_at = 0
        self._recovered_at = 0

    def note_failure(self, id: Id, turn: int, attempts: int, error: BaseException) -> None:
        if id not in self.first_failures:
            self.first_failures[id] = FirstFailure(turn, attempts - 1)
            if turn > self.last_success:
                self._in_doubt[id] = turn
        if not is_about_data(error):
            # They outlast `forget`, so that an outage on a quiet queue does not take one by one.
            turns = self._unexplained | {id: self.first_failures[id].turn}
            self._unexplained = dict(sorted(turns.items(), key=lambda item: item[1])[-2:])

    def note_earlier_failure(self, id: Id, attempts: int) -> None:
        """It failed in another run, so it is no sign of an outage now."""
        self.first_failures.setdefault(id, FirstFailure(self.turn, attempts))

    def is_singled_out(self, id: Id) -> bool:
        return self.last_success > self.first_failures[id].turn

    def in_doubt(self) -> dict[Id, int]:
        """The turn of each one's first failure."""
        if (success := self.last_success) != self._sifted_at:
            self._in_doubt = {id: turn for id, turn in self._in_doubt.items() if turn > success}
            self._sifted_at = success
        return self._in_doubt

    def is_failing(self, under_way: int) -> bool:
        """Failures are often quicker than successes, so most of the work must have come back."""
        return len(self.in_doubt()) >= max(OUTAGE_FAILURES, under_way)

    def may_be_outage(self, id: Id, error: BaseException, *, is_all_tried: bool) -> bool:
        """Whether a message's last failure may be no fault of its own, for all that is known."""
        if is_lost_connection(error) and self.first_failures[id].turn >= self._recovered_at:
            return True
        in_doubt = len(self.in_doubt())
        if is_about_data(error):
            return in_doubt >= OUTAGE_FAILURES if is_all_tried else in_doubt > 1
        if self.is_singled_out(id):
            return in_doubt > 1
        if not is_all_tried or in_doubt >= OUTAGE_FAILURES or is_about_a_service(error):
            return True
        return any(
            other != id and turn >= self.last_success for other, turn in self._unexplained.items()
        )

    def has_recovered(self) -> bool:
        """End the outage, if it is over."""
        if self.outage is None or self.last_success <= self.outage.turn:
            return False
        self.outage = None
        self.note_recovery()
        return True

    def note_recovery(self) -> None:
        self._recovered_at = self.last_success

    def forget(self, ids: list[Id]) -> None:
        for id in self.first_failures.keys() & ids if self.first_failures else ():
            del self.first_failures[id]
            self._in_doubt.pop(id, None)
