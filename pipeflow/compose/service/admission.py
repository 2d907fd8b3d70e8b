"""The line in which calls wait to enter a service's flow, and what it does under overload.

First come, first served is the worst order for callers that give up: once the wait is as long as
their patience, each call is begun just before it is abandoned. So there are two more rules.

1. A call whose deadline is known, and cannot be met, is refused. The deadline is its `timeout=`.
2. Any other call may be a patient one, and is never refused. But while such callers are giving up,
   and the oldest call is near the age at which they do, the newest goes first. A call that outlives
   that age has shown itself patient, and goes before all.

The line writes to the flow's input by callback, so that a call costs its stage no step.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from math import inf, isnan
from statistics import median_low
from time import perf_counter
from typing import Final
from weakref import WeakSet

from ...backend.loop import Alarm
from ...core.engine import Engine
from ...core.link import EMPTY, UNCONNECTED, Link
from ...core.receipts import Claim
from ...core.stage import Stage
from ...core.waiting import Bell, Waiter
from ...errors import StageError, Stalled, Unfinished
from ...graph.declaration import Delay
from ...graph.graph import Graph, Port
from ...log import Logger
from ..enclosing import calls_in
from ..pool.dealer import Dealer
from .calls import TOO_BUSY, NeverBegun, Overloaded, ServiceCall, ServiceClosed

log = Logger("pipeflow.service")

_SAMPLES: Final = 32
_ENOUGH: Final = 3  # samples, so that one slow start or one cancelled call decides nothing
_MEMORY: Final = 5.0  # seconds for which a sign of overload counts, beyond the callers' patience
_SOON: Final = 0.001  # until the line is reviewed, after a call has joined it
_LATER: Final = 0.02  # ... and again, for as long as calls wait
_TOO_SLOW: Final = "the call was started, and was not answered in time"


class Admission(Waiter):
    """As the writer of the flow's input, it is woken when a call has been consumed."""

    def __init__(self, run: Engine, graph: Graph) -> None:
        super().__init__(run.dispatcher)
        self.waiting: OrderedDict[ServiceCall, None] = OrderedDict()
        self.unfinished = 0  # those that wait, and those within the flow
        self.done = Bell()  # rung when it may have nothing more to write
        self._durations: deque[float] = deque(maxlen=_SAMPLES)  # of recent calls, within the flow
        self._last_entered = -inf  # of the call that was answered last
        self.told: WeakSet[Exception] = WeakSet()  # the errors that have reached a call
        self.run = run
        self._link = self._entrance = UNCONNECTED  # the second stays when it is closed
        self._time = run.dispatcher.loop.time
        # A batch takes more calls at once the more are waiting.
        self._may_batch = any(
            call.delay is not Delay.NONE and not call.declaration.stateless and call.inner is None
            for call in calls_in(graph.nodes)
        )
        # A pool begins on a call by consuming it, and a plain stage ends so.
        first = graph.entry.node.call.delay if isinstance(graph.entry, Port) else Delay.NONE
        self._begins_by_consuming = first not in (Delay.NONE, Delay.UNKNOWN)
        self._offered: ServiceCall | None = None
        self._is_writing = False
        self._empty_at = inf  # when the flow last had room for a call, and none was waiting
        self._widest = 1  # the most calls that the flow has had since then
        self._waiting_since = inf  # when a call last joined an empty line
        self._patience: deque[float] = deque(maxlen=_SAMPLES)  # the ages at which callers gave up
        self._giving_up_until = self._overloaded_until = -inf
        self._reviews = Alarm(run.dispatcher.loop, self._review)

    @property
    def is_empty(self) -> bool:
        return not self.waiting and self._link.record is EMPTY

    @property
    def blocked_by(self) -> Stage | None:
        """The stage that must take the next call before any other can enter."""
        link = self._link
        return None if link.record is EMPTY or link.consumer is None else link.consumer.owner

    @property
    def taken(self) -> int:
        return self._link.consumed

    def has(self, call: ServiceCall) -> bool:
        """Whether the flow has yet to begin on `call`."""
        return call in self.waiting or (self._link.claim is call and not self._link.peeked)

    def write_to(self, link: Link) -> None:
        self._link = self._entrance = link
        link.set_writer(self)
        self.wake()

    def check_time(self, timeout: float) -> None:
        """Refuse at once a call that could not be answered within `timeout`."""
        if isnan(timeout):
            raise ValueError("the timeout is not a number")
        if timeout <= 0:
            raise NeverBegun("there was no time left for this call")
        if self._is_hopeless(len(self.waiting), timeout):
            raise Overloaded(TOO_BUSY)

    def join(self, call: ServiceCall, timeout: float | None) -> None:
        call.made = now = self._time()
        self.unfinished += 1
        if not self.waiting:
            self._waiting_since = now
        self.waiting[call] = None
        if timeout is not None and timeout < inf:
            call.deadline = now + timeout
            call.timer = self.dispatcher.loop.at(call.deadline, call.wake)
        if self._link.record is EMPTY:
            self.wake()
        if (now < self._overloaded_until or timeout is not None) and self.waiting:
            self._reviews.ring_by(now + _SOON)

    def leave(self, call: ServiceCall) -> None:
        """The caller waits no longer: it has its answer, or has given up."""
        if call.timer is not None:
            call.timer.cancel()
        if not call.settled:
            call.resume = None
            self.note_giving_up(call)
            is_withdrawn = self.withdraw(call)
            call.left_with = NeverBegun(TOO_BUSY) if is_withdrawn else TimeoutError(_TOO_SLOW)
        elif call.error is None and call.diverted is None:
            call.is_answered = True
            # Only now: an answer is of no use until its caller has it.
            self._note_duration(call)

    def note_settled(self, call: ServiceCall) -> None:
        self.unfinished -= 1
        error = call.error
        if error is not None and isinstance(error, StageError | Stalled):
            self.told.add(error)
        if (resume := call.resume) is not None:
            call.resume = None
            resume()
        elif type(call.left_with) is TimeoutError:
            if error is None:
                self._note_duration(call)
            else:
                log.warning("a call failed after its caller had left", exc_info=error)
        if call.bypass is not None:
            call.make_room()

    def withdraw(self, call: ServiceCall) -> bool:
        """Take a call out of the line. False if the flow has begun on it."""
        error = Unfinished("the caller has left")
        if not self.has(call):
            return self._withdraw_from_pool(lambda claim: claim.context is call.context, error)
        self._take_back()
        del self.waiting[call]
        call.abandon(error)
        self.wake()
        return True

    def _withdraw_from_pool(self, is_unwanted: Callable[[Claim], bool], error: Exception) -> bool:
        """A pool that comes first has not begun on the calls that wait in it for their turn."""
        first = self._entrance.reader
        return isinstance(first, Dealer) and first.withdraw(is_unwanted, error)

    def close(self, reason: str) -> None:
        """Refuse every call that the flow has not begun on."""
        error = ServiceClosed(f"the service takes no more calls: {reason}")
        self._reviews.cancel()
        self._take_back()
        link = self._link
        if link.writer is self:
            link.set_writer(None)
        if self.run.root.cancelled:
            self._withdraw_from_pool(lambda claim: True, error)
        self._link = UNCONNECTED
        while self.waiting:
            self.waiting.popitem(last=False)[0].abandon(error)

    # Feeding the flow

    def wake(self) -> None:
        """Write calls to the flow, until one has to wait on the link."""
        link, waiting, dispatcher = self._link, self.waiting, self.dispatcher
        while link.record is EMPTY and not self._is_writing:
            now = self._time()
            if self._offered is not None:
                if self._begins_by_consuming:
                    self._offered.entered = now
                self._offered = None
            if not waiting or link.severed:
                self._empty_at, self._widest = now, 1
                if link.severed or self.run.stopping:
                    self.done.ring()
                return
            if dispatcher.current is not None and perf_counter() > dispatcher.slice_end:
                # A function that blocks would otherwise keep several answers from their callers.
                dispatcher.loop.soon(self.wake)
                return
            if (width := self.unfinished - len(waiting)) > self._widest:
                self._widest = width
            call = waiting.popitem(False)[0]
            if now < self._overloaded_until or call.deadline < inf:
                self._put_first(call)
                if (chosen := self._choose(now)) is None:
                    return
                del waiting[call := chosen]
            call.entered, self._is_writing = now, True
            if not link.hand_over(call.tag, call):
                self._offered = call
            self._is_writing = False

    def _put_first(self, call: ServiceCall) -> None:
        self.waiting[call] = None
        self.waiting.move_to_end(call, last=False)

    def _take_back(self) -> None:
        """The call on the link goes back to the head of the line, unless the flow has seen it."""
        call, link = self._offered, self._link
        if call is not None and link.claim is call and not link.peeked:
            self._offered = None
            link.withdraw()
            self._put_first(call)

    # Overload

    def _note_duration(self, call: ServiceCall) -> None:
        self._durations.append(self._time() - call.entered)
        self._last_entered = call.entered

    def note_giving_up(self, call: ServiceCall) -> None:
        now = self._time()
        self._note_overload(now, now - call.made)
        if now < call.deadline - _LATER:
            if now > self._giving_up_until:
                self._patience.clear()
            self._patience.append(now - call.made)
            self._giving_up_until = self._overloaded_until
        if self.waiting:
            self._reviews.ring_by(now + _SOON)

    def _note_overload(self, now: float, patience: float) -> None:
        self._overloaded_until = max(self._overloaded_until, now + 2 * patience + _MEMORY)

    def _is_hopeless(self, ahead: int, seconds: float) -> bool:
        """Whether even at best, a call behind `ahead` others would take more than `seconds`."""
        if not self._is_saturated():
            return False
        has_offer = self._link.record is not EMPTY and not self._link.peeked
        width = max(self._widest, self.unfinished - len(self.waiting) - has_offer)
        rounds = (ahead + has_offer) // width + 1
        usual = min(self._durations[-1], median_low(self._durations))
        if self._time() - self._waiting_since > seconds > usual:
            # This is no burst. A shorter line keeps the flow as busy, and leaves room for delays.
            seconds -= (seconds - usual) / 4
        return rounds * usual > seconds

    def _is_saturated(self) -> bool:
        """Whether the flow has shown how many calls it can have at once, and for how long."""
        if not self.waiting or len(self._durations) < 2:  # the first may have loaded something
            return False
        has_stayed_full = self._empty_at < self._last_entered  # while a call went right through
        return has_stayed_full or (self.dispatcher.idle and not self._may_batch)

    def _review(self) -> None:
        """Refuse the newcomers that have no hope, and choose afresh which call is next."""
        now, waiting = self._time(), self.waiting
        if self._is_saturated():
            newcomers = []
            for call in reversed(waiting):
                if call.is_reviewed:
                    break
                newcomers.append(call)
            ahead = len(waiting) - len(newcomers)
            for call in reversed(newcomers):
                call.is_reviewed = True
                left = call.deadline - now
                if left < inf and self._is_hopeless(ahead, left):
                    self._refuse(call, now)
                else:
                    ahead += 1
        if waiting:
            self._take_back()
            self.wake()
            if now < self._overloaded_until:
                self._reviews.ring_by(now + _LATER)

    def _refuse(self, call: ServiceCall, now: float) -> None:
        self._note_overload(now, call.deadline - call.made)
        del self.waiting[call]
        call.abandon(Overloaded(TOO_BUSY))

    def _choose(self, now: float) -> ServiceCall | None:
        """The call that should go next, if any should yet."""
        waiting = self.waiting
        call = next(iter(waiting))
        while len(waiting) > 1 and self._is_too_late(call, now):
            self._refuse(call, now)
            call = next(iter(waiting))
        patience = call.deadline - call.made
        if patience == inf and now < self._giving_up_until and len(self._patience) >= _ENOUGH:
            patience = median_low(self._patience)
            if patience / 2 < now - call.made < 1.1 * max(self._patience):
                call = next(reversed(waiting))
        if self._backlog_seconds() > patience / 4:
            self._reviews.ring_by(now + _LATER)
            return None
        return call

    def _is_too_late(self, call: ServiceCall, now: float) -> bool:
        """Whether it would probably be abandoned, if it were begun now."""
        allowed, left = call.deadline - call.made, call.deadline - now
        if len(self._durations) < _ENOUGH or left > max(self._durations) + _LATER:
            return False
        # A call that takes longer than is allowed is lost whenever it begins.
        usual = sorted(seconds for seconds in self._durations if seconds < allowed)
        needed = usual[len(usual) * 7 // 8] if usual else allowed / 2
        return left < needed + min((allowed - needed) / 8, _LATER)

    def _backlog_seconds(self) -> float:
        """How long calls wait for their key's turn in a pool, where they cannot be chosen among."""
        pools = self.run.pools
        backlog = sum(p.turns.count / max(p.size - p.idle, 1) for p in pools)
        return backlog and backlog * min(self._durations, default=0)
