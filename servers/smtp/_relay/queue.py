"""One route's mail, from when it is claimed until its fate has been recorded."""

import time
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import pipeflow as pf
from pipeflow.extend import Bell, Logger, RareWarnings

from .._errors import (
    LoginDemanded,
    Reject,
    SpoolError,
    TooManyConnections,
    Undelivered,
    Unreachable,
    Withdrawn,
    causes,
    log_in_context,
)
from .._message import Message
from .._protocol.client import Delivery
from .allowance import Allowance
from .attempts import ClaimedMessage
from .backoff import HopBackoff
from .claims import MAX_BYTES_AT_ONCE, Demand
from .load import Load
from .picking import SCANNED_AT_ONCE, Rotation
from .shares import SLOW, Shares

log = Logger("pipeflow.smtp")

FEWEST_AHEAD, MOST_AHEAD = 4, 1024
MAX_OPEN = 4096


class Lane:
    """One destination's claimed messages, and how many more of its own are in the pipeline."""

    __slots__ = ("has_turn", "name", "open", "ready")

    def __init__(self, name: str) -> None:
        self.name = name
        self.ready: deque[ClaimedMessage] = deque()
        self.open = 0
        self.has_turn = False


class RouteQueue:
    """`deal` writes claimed messages, a destination at a time. The recorder does the rest.

    `wake(urgent)` tells the recorder that there is a result to record, or that more is needed.
    Without `shares`, any destination may fill the pipeline.
    """

    def __init__(
        self,
        backoff: HopBackoff,
        shares: Shares | None,
        allowance: Allowance | None,
        wake: Callable[[bool], None],
        *,
        once: bool,
        access_log: bool,
    ) -> None:
        self.backoff = backoff
        self.number = 0
        self.finished: list[ClaimedMessage] = []
        self.held_back: dict[int, None] = {}  # Refused for want of a login, the earliest first.
        self.expiry_due = self.closed = self.ended = False
        self._shares, self._wake, self._once, self._access_log = shares, wake, once, access_log
        self._allowance = allowance
        self._bell = Bell()
        self._lanes: dict[str, Lane] = {}
        self._turns: deque[Lane] = deque()  # Those that have a message, and room for it.
        self._open: set[ClaimedMessage] = set()
        self._load = Load(shares) if shares else None
        self._rotation = Rotation()
        self._warnings = RareWarnings(log)
        self._dealt = self._slow_room = self._room_if_quick = 0
        self._ahead = FEWEST_AHEAD
        self._backlog = True
        self._searching = False  # For mail that could pass a jam.

    @property
    def under_way(self) -> bool:
        return bool(self._open or self._turns)

    @property
    def waits_for_rate(self) -> bool:
        """Whether the spool has mail that only the route's rate keeps back."""
        return self._backlog and self._rate_is_spent() and not (self.closed or self.backoff.down)

    @property
    def busy(self) -> bool:
        return self._ahead > FEWEST_AHEAD or bool(self.finished)

    @property
    def only_waiting(self) -> bool:
        """Whether there is mail in the pipeline, and none of it has come as far as `smtp`."""
        return bool(self._open) and all(claim.delivery is None for claim in self._open)

    async def deal(self, io: pf.IO[Any, Message]) -> None:
        """Write messages until the queue is closed or the run stops, and wait for their fates."""
        window, ours = pf.Window(io, MAX_OPEN, self._on_settled), copy_context()
        while not (io.stopping or self.closed):
            if not (self._turns and self._may_deal()):
                await io.wait(self._bell)
            elif (claim := self._next()) is not None:
                receipt = await window.receipt(claim, ours.copy())
                try:
                    await io.output(claim.message, receipt=receipt)
                except pf.EndOfFile:
                    break
        self.close()
        io.sever_output()
        await window.drain()
        self.ended = True
        self._wake(True)

    def close(self) -> None:
        self.closed = True
        self.put_back()
        self._bell.ring()

    def put_back(self) -> None:
        """Return to the spool all that has been claimed and not yet written."""
        self._turns.clear()
        for lane in list(self._lanes.values()):
            self._empty(lane)

    def demand(self) -> Demand:
        """Claim ahead only what will soon be sent, so that another relay can have the rest."""
        dealt, self._dealt = self._dealt, 0
        self._ahead = self._room_if_quick = min(max(4 * dealt, FEWEST_AHEAD), MOST_AHEAD)
        demand = Demand(self.number, 0, self._room, self._notice_delays(), self._rotation)
        if self.closed:
            wanted = 0
        elif self.backoff.down:
            wanted = 0 if self.under_way or self.backoff.pausing or self._once else 1
        else:
            ready = [claim for lane in self._turns for claim in lane.ready]
            wanted = self._ahead - len(ready)
            if sum(claim.weight for claim in ready) > MAX_BYTES_AT_ONCE:
                wanted, self._room_if_quick = 0, 1
            wanted = max(wanted, FEWEST_AHEAD - len(self._turns), 0)  # For a newcomer.
            is_jammed = bool(self._load and self._load.jammed)
            self._searching = is_jammed and not dealt and self._room_if_quick > 1
            if self._searching:
                wanted = max(wanted, min(SCANNED_AT_ONCE, MOST_AHEAD - len(ready)))
            if is_jammed and not wanted:
                wanted = FEWEST_AHEAD
                self._ask_for_better(demand)
        if self._allowance:
            wanted = min(wanted, self._allowance.left())
        if self._rate_is_spent():
            self.put_back()
        demand.wanted = wanted
        return demand

    def supplied(self, demand: Demand) -> None:
        self._backlog = demand.backlog
        for claim in demand.claims:
            if (lane := self._lanes.get(claim.destination)) is None:
                lane = self._lanes[claim.destination] = Lane(claim.destination)
            lane.ready.append(claim)
            if not lane.has_turn:
                self._review(lane)
        if self.closed or (self.backoff.down and self.backoff.pausing):
            self.put_back()
        if self._turns:
            self._reorder_if_jammed()
            if demand.newest and demand.claims:
                self._shed_excess()
            self._bell.ring()

    def recorded(self, claims: list[ClaimedMessage]) -> None:
        for claim in claims:
            if claim.result == "deferred" and isinstance(claim.error, LoginDemanded):
                self.held_back[claim.key] = None

    def _rate_is_spent(self) -> bool:
        return self._allowance is not None and not self._allowance.left()

    def _room(self, destination: str) -> int:
        """How many more to claim. It is called in the spool's thread."""
        shares, lane = self._shares, self._lanes.get(destination)
        ready = len(lane.ready) if lane else 0
        if self._searching and not (shares and destination in shares.slow):
            return 1 - ready  # One of each, to find those that are not in trouble.
        if shares is None or shares.is_quick(destination):
            return self._room_if_quick - ready
        room = max(shares.limit(destination), FEWEST_AHEAD) - ready
        if destination in shares.slow:
            room = max(min(room, self._slow_room), 0)
            self._slow_room -= room
        return room

    def _ask_for_better(self, demand: Demand) -> None:
        """No more may be claimed, and all of it may stall. Take only mail that would go first."""
        load = self._load
        assert load is not None
        hopeful = [lane.ready[0] for lane in self._turns if not load.is_suspect(lane.name)]
        # Or quick mail would be claimed and put back again and again.
        has_worse = len(hopeful) < len(self._turns) or not all(map(load.good_signs, hopeful))

        def is_wanted(name: str) -> bool:
            lane = self._lanes.get(name)
            return not (load.is_suspect(name) or (lane and lane.ready))

        demand.room = lambda name: has_worse and load.shares.is_quick(name) and is_wanted(name)
        demand.newest = max((claim.arrived for claim in hopeful), default=0.0), is_wanted

    def _shed_excess(self) -> None:
        """Put back the mail that would go last, to make room for what has overtaken it."""
        weights = [claim.weight for lane in self._turns for claim in lane.ready]
        count, weight = len(weights), sum(weights)
        while count > MOST_AHEAD or weight > 2 * MAX_BYTES_AT_ONCE:
            lane = self._turns.pop()
            count -= len(lane.ready)
            weight -= sum(claim.weight for claim in lane.ready)
            self._empty(lane)

    def _notice_delays(self) -> set[str]:
        """Returns the slow destinations."""
        if (load := self._load) is None:
            return set()
        shares, now = load.shares, time.monotonic()
        for claim in [claim for claim in self._open if now - claim.began >= SLOW]:
            lane = self._lanes[claim.destination]
            # Where slow mail has one connection, a single message must not use it up for a domain.
            if not (claim.is_slow or lane.open == shares.for_slow == 1):
                claim.is_slow = True  # Once only: the domain's other mail may show it to be quick.
                shares.note(claim.destination, now - claim.began)
                self._review(lane)
        load.review(now, [lane.name for lane in self._turns])
        if held_up := load.held_up([lane.ready[0] for lane in self._turns]):
            self._warnings.warn(
                "mail waits behind stalled deliveries",
                route=self.backoff.route,
                connections=load.in_use(),
                domains_waiting=held_up,
            )
        self._reorder_if_jammed()
        slow = [lane for lane in self._lanes.values() if lane.name in shares.slow]
        self._slow_room = shares.slow_window - sum(lane.open + len(lane.ready) for lane in slow)
        return shares.slow

    def _reorder_if_jammed(self) -> None:
        """The mail that came with the stalled mail is the likeliest to stall too."""
        if (load := self._load) and load.jammed:

            def rank(lane: Lane) -> tuple[bool, int, float]:
                first = lane.ready[0]
                return load.is_suspect(lane.name), -load.good_signs(first), -first.arrived

            self._turns = deque(sorted(self._turns, key=rank))

    def _may_deal(self) -> bool:
        """Whether the first lane may go. For a spare, it brings forward one that deserves it."""
        load = self._load
        if self._rate_is_spent():
            return False
        if load is None or load.has_room():
            return True
        if load.spare_is_due:
            for _ in range(len(self._turns)):
                if load.has_spare_for(self._turns[0].ready[0]):
                    return True
                self._turns.rotate(-1)
        return False

    def _next(self) -> ClaimedMessage | None:
        lane, shares = self._turns.popleft(), self._shares
        lane.has_turn = False
        if shares and lane.open >= shares.limit(lane.name):
            return None  # It has been found slow since it got its turn.
        claim = lane.ready.popleft()
        if claim.key in claim.notes.recalled:
            self._withdraw(claim)
            self._review(lane)
            return None
        lane.open += 1
        self._open.add(claim)
        if self._allowance:
            self._allowance.spend()
        if self._load:
            self._load.begin(claim)
        self._review(lane)
        self._dealt += 1
        if self._backlog and (self._dealt == self._ahead // 2 or not (lane.ready or self._turns)):
            self._wake(True)
        return claim

    def _review(self, lane: Lane) -> None:
        """Give a lane a turn if it can use one, or forget it if it is empty."""
        if not lane.ready:
            if not lane.open:
                del self._lanes[lane.name]
        elif not lane.has_turn and not (
            self._shares and lane.open >= self._shares.limit(lane.name)
        ):
            lane.has_turn = True
            self._turns.append(lane)

    def _empty(self, lane: Lane) -> None:
        """Return the mail of a lane that is no longer among the turns."""
        while lane.ready:
            self._withdraw(lane.ready.popleft())
        lane.has_turn = False
        self._review(lane)

    def _withdraw(self, claim: ClaimedMessage) -> None:
        claim.error = Withdrawn()
        self.finished.append(claim)

    def _on_settled(self, receipt: pf.Receipt) -> None:
        claim: ClaimedMessage = receipt.tag
        error = claim.error = receipt.error and _meaning_of(receipt.error, claim.delivery)
        if error is None and not receipt.reached_end:
            claim.error = Reject(550, "5.7.1 the message was dropped by a filter")
        elif self._access_log if error is None else isinstance(error, Undelivered):
            _log_deliveries(receipt, claim)
        self.finished.append(claim)
        self._open.remove(claim)
        if self._load:
            self._load.end(claim, time.monotonic())
        lane = self._lanes[claim.destination]
        lane.open -= 1
        self._review(lane)
        if isinstance(error, Unreachable):
            self.expiry_due |= self.backoff.failed(error)
            if self.backoff.down:
                self.put_back()
        elif self.backoff.fault is not None and not isinstance(error, Withdrawn):
            self.backoff.succeeded()
        if self._turns:
            self._bell.ring()
        # A relay that has caught up lets results gather: each of its syncs holds the receiver up.
        self._wake(not self._open and (self._backlog or self._once))


def _log_deliveries(receipt: pf.Receipt, claim: ClaimedMessage) -> None:
    """One line for each reply with which the next hop took the message."""
    event, id = "message delivered", claim.message.id
    if claim.delivery is None:  # The flow is the user's own.
        if claim.error is None:
            log_in_context(receipt, event, id=id, to=",".join(claim.message.recipients))
        return
    by_reply: dict[str, list[str]] = {}
    for to, fate in claim.delivery.outcomes.items():
        if fate.state == "delivered":
            by_reply.setdefault(fate.reason, []).append(to)
    for reply, names in by_reply.items():
        log_in_context(receipt, event, id=id, to=",".join(names), reply=reply)


def _meaning_of(error: BaseException, delivery: Delivery | None) -> BaseException:
    """The error by which the spool should go. A stop is no attempt, unless it cut one off."""
    for cause in causes(error):
        if (
            isinstance(cause, pf.Unfinished)
            and delivery
            and (delivery.outcomes or delivery.committed)
        ):
            delivery.break_off("the relay was stopped", dot_sent=True)
            return Withdrawn() if delivery.succeeded else Undelivered(delivery.outcomes)
        if isinstance(cause, (TooManyConnections, pf.Unfinished)):
            return Withdrawn()
        if isinstance(cause, (Reject, SpoolError, Withdrawn)):
            return cause
    return error
