"""The `spooled` stage: the source of the relay, and the one that hears how each message fared."""

import os
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from contextvars import copy_context
from typing import Any

import anyio
import anyio.lowlevel

import pipeflow as pf
from pipeflow.extend import Bell, Delay, Helper, Logger, Nudge, Work, builtin

from .._errors import (
    DamagedSpool,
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
from .._protocol.policy import own_name
from .._spool.spool import Spool
from .backoff import HopBackoff
from .claims import MAX_BYTES_AT_ONCE, ClaimedMessage, Schedule, SpoolClaims, Tally

log = Logger("pipeflow.smtp")

POLL = 0.1  # How soon mail that another process has spooled is seen.
GATHER = 0.02  # How long a result may wait for others, to share their transaction.
FEWEST_AHEAD, MOST_AHEAD = 4, 1024
MAX_OPEN = 4096


@builtin("spooled", delay=Delay.NONE, inputs=0, effects=True, acknowledges=True, in_specs=False)
def spooled(
    path: str | os.PathLike[str],
    *,
    once: bool = False,
    schedule: Schedule = Schedule(),  # noqa: B008 - it is frozen
    hostname: str | None = None,
    tally: Tally | None = None,
    access_log: bool = False,
) -> Work[Any, Message]:
    """Write each message in a spool as it falls due, and remove it when its receipt succeeds.

    A `Reject` with a 5xx code fails the message, as does a filter that drops it; its sender gets a
    bounce from `hostname`. Any other error has it tried again, by `schedule`. With `once`, the
    stage ends when nothing more is due. `tally` is kept up to date; `access_log` logs successes.
    """
    name = own_name(hostname)

    @contextmanager
    def open_claims(counts: Tally) -> Iterator[SpoolClaims]:
        with (
            Spool(path) as spool,
            closing(SpoolClaims(spool, schedule, name, counts, once=once)) as held,
        ):
            yield held

    def work(io: pf.IO[Any, Message]) -> Awaitable[None]:
        counts = tally or Tally()
        backoff = HopBackoff(schedule.first, counts)
        return SpoolReader(io, open_claims(counts), backoff, access_log).run()

    return work


class SpoolReader:
    """The stage writes claimed messages, while a helper records results and claims more."""

    _claims: SpoolClaims

    def __init__(
        self,
        io: pf.IO[Any, Message],
        claims: AbstractContextManager[SpoolClaims],
        backoff: HopBackoff,
        access_log: bool,
    ) -> None:
        self._io = io
        self._nudge = Nudge()
        self._recorder = Helper(io, "spool recorder", lambda: self._run_recorder(claims))
        self._backoff = backoff
        self._access_log = access_log
        self._window = pf.Window(io, MAX_OPEN, self._on_settled)
        self._bell = Bell()
        self._ready: deque[ClaimedMessage] = deque()
        self._finished: list[ClaimedMessage] = []
        self._dealt = 0
        self._ahead = FEWEST_AHEAD
        self._backlog = True
        self._polling = self._drained = self._ending = self._ended = False
        self._expiry_due = False

    async def run(self) -> None:
        await self._deal()
        self._ending = True
        self._io.sever_output()
        await self._window.drain()
        self._ended = True
        self._nudge.give()
        await self._recorder.join()

    async def _deal(self) -> None:
        io, ready, ours = self._io, self._ready, copy_context()
        while not (io.stopping or self._drained):
            if not ready:
                await io.wait(self._bell)
                continue
            claim = ready.popleft()
            self._dealt += 1
            if self._backlog and len(ready) in (0, self._ahead // 2):
                self._nudge.give()
            if claim.key not in self._claims.deleted:
                receipt = await self._window.receipt(claim, ours.copy())
                try:
                    await io.output(claim.message, receipt=receipt)
                except pf.EndOfFile:
                    return

    def _on_settled(self, receipt: pf.Receipt) -> None:
        claim: ClaimedMessage = receipt.tag
        error = claim.error = receipt.error and _meaning_of(receipt.error, claim.delivery)
        if error is None and not receipt.reached_end:
            claim.error = Reject(550, "5.7.1 the message was dropped by a filter")
        elif self._access_log if error is None else isinstance(error, Undelivered):
            _log_deliveries(receipt, claim)
        self._finished.append(claim)
        if isinstance(error, Unreachable):
            self._expiry_due |= self._backoff.failed(error)
            if self._backoff.down:
                self._put_back()
        elif not isinstance(error, Withdrawn):
            self._backoff.succeeded()
        # A relay that has caught up lets results gather: each of its syncs holds the receiver up.
        if self._polling or (not self._window and (self._backlog or self._claims.once)):
            self._polling = False
            self._nudge.give()

    def _put_back(self) -> None:
        while self._ready:
            claim = self._ready.popleft()
            claim.error = Withdrawn()
            self._finished.append(claim)

    async def _run_recorder(self, claims: AbstractContextManager[SpoolClaims]) -> None:
        async with self._recorder.opened(claims) as self._claims:
            try:
                await self._exchange_until_ended()
            finally:
                # However we end, what was delivered must not be sent again.
                if self._finished:
                    await self._recorder.in_thread(self._claims.exchange, self._finished, 0)

    async def _exchange_until_ended(self) -> None:
        claims, recorder = self._claims, self._recorder
        while not self._ended:
            try:
                idle = await self._exchange()
                more_to_free = idle and await recorder.in_thread(claims.reclaim)
            except SpoolError as error:
                if claims.once or isinstance(error, DamagedSpool):
                    raise
                # Send no more until we can say what was sent: it would all go twice.
                log.error("cannot update the spool", reason=str(error))
                self._put_back()
                await anyio.sleep(1)
                continue
            if idle and claims.once and not more_to_free:
                self._drained = True
                self._bell.ring()
            may_be_done = claims.once and not (idle or self._window or self._ready)
            if more_to_free or may_be_done:
                await anyio.lowlevel.checkpoint()
            elif not self._ended:
                self._polling = not (self._finished or self._ahead > FEWEST_AHEAD)
                await self._nudge.wait(POLL if self._polling else GATHER)

    async def _exchange(self) -> bool:
        """Record results and claim more. Returns whether there was nothing at all to do."""
        claims, backoff = self._claims, self._backoff
        if claims.retry_asked():
            backoff.end_pause()
        finished, self._finished = self._finished, []
        under_way = bool(self._window or self._ready)
        wanted = self._wanted(under_way)
        try:
            more = await self._recorder.in_thread(claims.exchange, finished, wanted)
        except SpoolError:
            self._finished += finished
            raise
        except anyio.get_cancelled_exc_class():
            # It may not have run, and only a success is safe to record twice.
            self._finished += [claim for claim in finished if claim.error is None]
            raise
        bulky = sum(claim.weight for claim in more) > MAX_BYTES_AT_ONCE
        self._backlog = len(more) == wanted or bulky
        self._ready += more
        if backoff.down and backoff.pausing:
            self._put_back()
        self._bell.ring()
        if self._expiry_due and backoff.fault and backoff.down and not under_way:
            self._expiry_due = False
            await self._recorder.in_thread(claims.expire, backoff.fault)
        if claims.held_back and backoff.fault is None:
            await self._recorder.in_thread(claims.release, len(claims.held_back))
            return False
        if claims.held_back and not (under_way or more or backoff.pausing or claims.once):
            await self._recorder.in_thread(claims.release, 1)  # As a probe.
        return not (under_way or more or finished)

    def _wanted(self, under_way: bool) -> int:
        """Claim ahead only what will soon be sent, so that another relay can have the rest."""
        dealt, self._dealt = self._dealt, 0
        self._ahead = min(max(4 * dealt, FEWEST_AHEAD), MOST_AHEAD)
        if self._ending or self._drained:
            return 0
        if self._backoff.down:
            return 0 if under_way or self._backoff.pausing or self._claims.once else 1
        if sum(claim.weight for claim in self._ready) > MAX_BYTES_AT_ONCE:
            return 0
        return max(self._ahead - len(self._ready), 0)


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
