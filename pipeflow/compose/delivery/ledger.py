"""What a consumer owes its broker for each message that it holds. Nothing here does I/O.

    behind
       v
    shelved <-> fetched -> dealing -> in the pipeline -> finished               acknowledged
                   ^                        |
                   |                        +--> failed -> accused -> burials   dead-lettered
                   +--- waiting, parked <---------+-----------+-----> releases  left for another

A message is in `held` and in exactly one of these places, until the broker confirms that it has
left. One whose last attempt has failed is only *accused*, until `Health` shows that the pipeline
works. In an outage those that fail are *parked*, uncounted, and those not yet begun are *shelved*.
If the run ends first, the next one *defers* the accused: it waits until all others have been tried.

A crash or a failed batch takes many messages with it, and one of them is to blame. They are only
*suspects*, and a suspect makes its last attempt alone.

If keys are to keep their order, a message stays *behind* until the earlier of its key have left.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count, islice
from math import inf
from typing import Final, NamedTuple

from ...errors import Stalled, Unfinished
from ..calls.failures import Retry
from .health import Health, Outage
from .lines import Lines
from .neighbours import cause_of
from .subscription import DeadLetter, Id, Subscription, Values

MAX_REASON: Final = 1000
MAX_DEFERRED: Final = 1000
ACCUSED_SECONDS: Final = 1.0  # in which an outage would show, for one that has been singled out


class Waiting(NamedTuple):
    due: float
    place: int
    id: Id
    suspect: bool


class Accused(NamedTuple):
    since: float
    turn: int  # the latest that had been taken when it failed
    cause: BaseException
    reason: str


class Ledger:
    def __init__(self, subscription: Subscription, retry: Retry) -> None:
        self.health = Health()
        self.held: dict[Id, int] = {}  # the attempts begun at each
        self.fetched: Values = {}  # the garbage collector passes over such a dict
        self.shelved: Values = {}
        self._lines = Lines(subscription.key_of)
        self.behind = self._lines.behind
        self.dealing: Iterator[tuple[Id, bytes | None]] = iter(())
        self.finished: list[Id] = []
        self.failed: list[tuple[Id, int, BaseException]] = []  # each with its turn
        self.waiting: list[Waiting] = []  # a heap
        self.deferred: dict[Id, None] = {}  # those in `waiting` that are never due, oldest first
        self.parked: dict[Id, bool] = {}  # whether each is a suspect
        self.accused: dict[Id, Accused] = {}
        self.burials: list[DeadLetter] = []
        self.releases: list[tuple[Id, int]] = []
        self.failures = 0
        self.last_attempt = max(retry.attempts, 2)  # one shared failure never condemns a message
        self.exhausted_at = -1.0  # when the broker last had nothing to give
        self._subscription = subscription
        self._retry = retry
        self._tried_alone: set[Id] = set()
        self._sole: set[Id] = set()  # a deferred one, if the broker had no other to try first
        self._places = count()

    @property
    def set_aside(self) -> int:
        return len(self.waiting) + len(self.parked) + len(self.accused) + len(self.shelved)

    @property
    def quiet(self) -> bool:
        """Whether every message that is held is only waiting."""
        return len(self.held) == self.set_aside + len(self.behind)

    # Coming in

    def receive(self, values: Values) -> None:
        """New messages. After losing its last writes, a broker may give us some that we hold."""
        held = self.held
        if not held.keys().isdisjoint(values):
            values = {id: value for id, value in values.items() if id not in held}
        held |= dict.fromkeys(values, 1)
        if self._lines.key_of is not None:
            join, shelve = self._lines.join, self._shelve
            values = {id: v for id, v in values.items() if join(id, partial(shelve, id, v))}
        if self.shelved:  # while these were being fetched, so those are the older
            self.shelved |= values
        else:
            self.fetched = self.fetched | values if self.fetched else values

    def _shelve(self, id: Id, value: bytes | None) -> None:
        self.shelved[id] = value

    def unshelve(self, most: int) -> None:
        for id in list(islice(self.shelved, most)):
            self.fetched[id] = self.shelved.pop(id)

    def begin_dealing(self) -> None:
        self.dealing, self.fetched = iter(self.fetched.items()), {}

    def stop_dealing(self) -> None:
        """Take back what has not been dealt."""
        self.fetched = dict(self.dealing) | self.fetched

    def adopt(self, id: Id, attempts: int, *, failed: bool) -> None:
        """A message that another consumer, or an earlier run of this one, left unfinished."""
        if id in self.held:
            return
        self.held[id] = attempts + 1  # while it is behind, as for any that is about to be tried
        if self._lines.join(id, resume := partial(self._resume, id, attempts, failed=failed)):
            resume()

    def _resume(self, id: Id, attempts: int, *, failed: bool) -> None:
        self.held[id] = attempts
        if failed:
            self.health.note_earlier_failure(id, min(attempts, self.last_attempt - 1))
        if attempts < self.last_attempt:
            self._wait(id, 0, suspect=True)
        elif failed:
            self.held[id] = self.last_attempt - 1
            self.deferred[id] = None
            self._wait(id, inf, suspect=True)
        else:
            self._bury(id, "its consumer died or fell silent while it was being tried")

    # Trying again

    def resume_deferred(self, *, regardless: bool = False) -> None:
        """Make the deferred messages due, if another has succeeded since the first of them came."""
        if not self.deferred:
            return
        if self.health.is_singled_out(next(iter(self.deferred))):
            self.health.note_recovery()
        elif not regardless and len(self.deferred) < MAX_DEFERRED:
            return
        elif len(self.held) == 1:
            self._sole = set(self.deferred)
        for message in sorted(self._take_waiting(self.deferred)):
            self._wait(message.id, 0, suspect=True)

    def is_due(self, now: float) -> bool:
        return bool(self.waiting) and self.waiting[0].due <= now

    def goes_alone(self, message: Waiting) -> bool:
        return message.suspect and self.held[message.id] + 1 >= self.last_attempt

    def pop_due(self, now: float, most: int) -> list[Waiting]:
        """The next messages to try, for `retried` or `put_back`; or the one that goes alone."""
        due: list[Waiting] = []
        while len(due) < most and self.is_due(now):
            if self.goes_alone(self.waiting[0]):
                return due or [heappop(self.waiting)]
            due.append(heappop(self.waiting))
        return due

    def put_back(self, due: list[Waiting]) -> None:
        for message in due:
            heappush(self.waiting, message)

    def retried(self, due: list[Waiting], values: Values) -> None:
        for message in due:
            if message.id in values:
                if self.goes_alone(message):
                    self._tried_alone.add(message.id)
                self.held[message.id] += 1
                self.fetched[message.id] = values[message.id]
        self.forget([message.id for message in due if message.id not in values])

    def unpark(self, ids: Iterable[Id]) -> None:
        """Make these due before all others, in this order."""
        for id in ids:
            self._wait(id, -1, suspect=self.parked.pop(id))

    def parked_by_age(self) -> list[Id]:
        return sorted(self.parked, key=self.health.first_failures.__getitem__)

    # Failing

    def judge(self, now: float, under_way: int, *, ending: bool) -> None:
        """Decide what becomes of each message that has failed. `under_way` is how many are out."""
        health = self.health
        if health.has_recovered():
            self.unpark(self.parked_by_age())
        failed, self.failed = self.failed, []
        sharing = Counter(id(error) for _, _, error in failed)
        for message, turn, error in failed:
            cause = cause_of(error)
            if ending and isinstance(cause, Unfinished | Stalled):
                self._release_untried([message])
                continue
            self.failures += 1
            reason = str(error) if cause is not error else f"{type(error).__name__}: {error}"
            its_own = sharing[id(error)] == 1 and not isinstance(cause, Unfinished)
            alone = its_own or message in self._tried_alone
            if getattr(cause, "blameless", False):
                self._excuse(message, turn, cause)
            elif alone and getattr(cause, "permanent", False):
                self._bury(message, reason)
            else:
                health.note_failure(message, turn, self.held[message], cause)
                self._count_failure(message, Accused(now, health.turn, cause, reason), alone=alone)
                # An error that ends the run must count, or the next run would meet it for ever.
                if health.outage is None and (alone or not ending) and health.is_failing(under_way):
                    self._begin_outage(min(health.in_doubt().values()), reason)
        if self.accused:
            is_idle = self.quiet and not self.fetched
            self._try_accused(now, is_idle=is_idle, ending=ending)

    def _count_failure(self, id: Id, failure: Accused, *, alone: bool) -> None:
        attempts = self.held[id]
        if self.health.outage is not None:
            self._park(id, suspect=not alone)
        elif alone and attempts >= self._retry.attempts:
            self.accused[id] = failure
        else:
            self.held[id] = min(attempts, self.last_attempt - 1)
            self._wait(id, failure.since + self._retry.pause(attempts), suspect=not alone)
            if alone:  # a shared error has been logged or raised by the stage that met it
                self._log("failed, and will be tried again", id, failure.reason)

    def _try_accused(self, now: float, *, is_idle: bool, ending: bool) -> None:
        health = self.health
        for id, (since, turn, cause, reason) in list(self.accused.items()):
            is_all_tried = is_idle and (self.exhausted_at >= since or (ending and id in self._sole))
            no_more_to_learn = is_all_tried or (is_idle and ending)
            singled_out = id not in health.in_doubt() and now >= since + ACCUSED_SECONDS
            if health.last_success > turn or (
                (no_more_to_learn or singled_out)
                and not health.may_be_outage(id, cause, is_all_tried=is_all_tried)
            ):
                del self.accused[id]
                self._bury(id, reason)
            elif no_more_to_learn and ending and len(health.in_doubt()) <= 1:
                del self.accused[id]
                self.releases.append((id, self.last_attempt))
                self._log("is out of attempts, and is left for the next run to judge", id, reason)
            elif no_more_to_learn:
                self._begin_outage(health.turn, reason)
                return

    def _excuse(self, id: Id, turn: int, cause: BaseException) -> None:
        """The pipeline can finish nothing just now, so leave the work to consumers that can."""
        if self._subscription.hands_back:
            self._release_untried([id])
        else:
            self.health.note_failure(id, turn, self.held[id], cause)
            self._park(id, suspect=False)
        if self.health.outage is None:
            self._begin_outage(self.health.turn, str(cause))
        else:
            self.put_off_unstarted()

    def _begin_outage(self, turn: int, reason: str) -> None:
        health = self.health
        health.outage, in_doubt = Outage(turn, reason), health.in_doubt()
        for id in self.accused:
            self._park(id, suspect=False)
        self.accused.clear()
        for message in self._take_waiting(in_doubt):
            self._park(message.id, suspect=message.suspect, attempted=False)
        self.put_off_unstarted()
        for id in in_doubt.keys() & self.parked.keys():
            self.held[id] = health.first_failures[id].attempts_before

    def _park(self, id: Id, *, suspect: bool, attempted: bool = True) -> None:
        self.held[id] -= attempted
        self.parked[id] = suspect
        self._tried_alone.discard(id)

    def _wait(self, id: Id, due: float, *, suspect: bool) -> None:
        heappush(self.waiting, Waiting(due, next(self._places), id, suspect))

    def _take_waiting(self, ids: Container[Id]) -> list[Waiting]:
        taken = [message for message in self.waiting if message.id in ids]
        self.waiting = [message for message in self.waiting if message.id not in ids]
        heapify(self.waiting)
        self.deferred = {id: None for id in self.deferred if id not in ids}
        return taken

    def _bury(self, id: Id, reason: str) -> None:
        text = reason[:MAX_REASON].encode(errors="replace").decode()
        self.burials.append(DeadLetter(id, self.held[id], text))
        self._log("is being dead-lettered", id, reason)

    def _log(self, event: str, id: Id, reason: str) -> None:
        subscription = self._subscription
        subscription.warn(
            f"{subscription.words.one} {event}",
            id=subscription.describe(id),
            attempts=self.held[id],
            reason=reason[:MAX_REASON],
        )

    # Going out

    def put_off_unstarted(self) -> None:
        if self._subscription.hands_back:
            self.release_unstarted()
        else:
            self.stop_dealing()
            for id in self.fetched.keys() & self.health.first_failures.keys():
                del self.fetched[id]  # a retry keeps its place among those that have failed
                self._park(id, suspect=id in self._tried_alone)
            self.shelved, self.fetched = self.fetched | self.shelved, {}

    def release_unstarted(self) -> None:
        self.stop_dealing()
        self._release_untried([*self.fetched, *self.shelved, *self.behind])
        self.behind.clear()
        self.fetched, self.shelved = {}, {}

    def release_all(self, now: float) -> None:
        """The consumer is leaving, and nothing is in the pipeline."""
        self.release_unstarted()
        self.judge(now, 0, ending=True)
        self._try_accused(now, is_idle=True, ending=True)
        if len(in_doubt := self.health.in_doubt()) > 1:  # an outage may have been beginning
            for message in self.waiting:
                if message.id in in_doubt and not message.suspect:
                    self.held[message.id] = self.health.first_failures[message.id].attempts_before
        self.give_up(self.held)

    def give_up(self, ids: Iterable[Id]) -> None:
        """Release those of these messages that are not under way."""
        going = set(ids)
        self.stop_dealing()
        for untried in self.fetched, self.shelved, self.behind, self.accused:
            self._release_untried(leaving := [id for id in untried if id in going])
            for id in leaving:
                del untried[id]
        for id in going & self.parked.keys():
            del self.parked[id]
            self.releases.append((id, self.held[id]))
        self.held |= dict.fromkeys(going & self.deferred.keys(), self.last_attempt)
        self.releases += ((each.id, self.held[each.id]) for each in self._take_waiting(going))

    def _release_untried(self, ids: Iterable[Id]) -> None:
        self.releases += ((id, self.held[id] - 1) for id in ids)

    def forget(self, ids: list[Id]) -> None:
        held = self.held
        for id in ids:
            del held[id]
        self.health.forget(ids)
        self._lines.leave(ids)
        if self._tried_alone:
            self._tried_alone.difference_update(ids)
