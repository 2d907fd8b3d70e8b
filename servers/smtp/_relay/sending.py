"""The `smtp` stage: one of the paper's processes, with its one connection."""

import ssl
import time
from collections.abc import Sequence
from typing import Any

import anyio.to_thread

import pipeflow as pf
from pipeflow.extend import Bell, Delay, Logger, Work, builtin

from .._errors import (
    LoginDemanded,
    Outcome,
    Reject,
    SpoolError,
    TooManyConnections,
    Undelivered,
    Unreachable,
    Withdrawn,
    source_handles_failure,
)
from .._message import Message, require_message
from .._protocol.client import Delivery, ProtocolError
from .attempts import ClaimedMessage
from .hop import TIMEOUT, Hop, HopConnection, Security, reason_for

log = Logger("pipeflow.smtp")

MAX_CONNECTIONS_FOR_MESSAGE = 10
_PAUSES = pf.Retry(delay=1.0, max_delay=60.0, jitter=False)


def send(
    to: str | Sequence[str],
    *,
    tls: Security | None = None,
    user: str | None = None,
    password: str | None = None,
    context: ssl.SSLContext | None = None,
    helo: str | None = None,
    timeout: float = TIMEOUT,
) -> pf.Flow[Message, Message]:
    """Send each message to the server at `to` (HOST:PORT), and pass it on once it is accepted.

    Several servers are tried in order: each is used while those before it cannot be reached.

    `tls` is "starttls", or "implicit" on port 465, unless `to` is loopback and needs no `user` or
    `context`. Certificates are verified, against the system's authorities unless `context` is
    given. `timeout` is for each reply and each block, and is doubled for the reply to the text.

    A message goes to all of its recipients or to none, unless it came from `spooled`, which can
    record each one's fate. A failure is a `Reject`. If the message came from `spooled` or `serve`,
    that hears of it and the stage goes on; otherwise it is raised.
    """
    names = [to] if isinstance(to, str) else list(to)
    if not names:
        raise ValueError("name at least one next hop")
    hops = [Hop.of(name, tls, user, password, context, helo, timeout) for name in names]
    for hop in hops[:-1]:
        hop.has_spare = True
    return send_to(*hops)


def sends_mail(flow: pf.Flow[Any, Any]) -> bool:
    kinds = (node.call.declaration for node in flow.graph.nodes)
    return any(Message in kind.takes and kind.effects for kind in kinds)


@builtin(
    "smtp",
    delay=Delay.NONE,
    takes=(Message,),
    stepped=False,
    effects=True,
    discards_output=True,
    in_specs=False,
)
def send_to(*hops: Hop) -> Work[Message, Message]:
    return lambda io: Sender(io, *hops).run()


class Sender:
    def __init__(self, io: pf.IO[Any, Message], *hops: Hop) -> None:
        self._io = io
        self._hops = hops
        self._hop = hops[0]  # That of the connection.
        self._connection: HopConnection | None = None
        self._refusals = 0

    async def run(self) -> None:
        io = self._io
        try:
            async for record in io:
                message = require_message(record)
                try:
                    await self._deliver(message)
                except (Reject, SpoolError, Withdrawn) as failure:
                    if not source_handles_failure(io.receipts()):
                        if self._connection is not None:
                            await self._connection.finish()
                        raise
                    if isinstance(failure, TooManyConnections):
                        await self._leave_to_others(message, failure)
                    else:
                        io.fail(failure)
                else:
                    io.delivered()
                    if not io.at_end:
                        await io.output(message)
                del record, message  # Or an idle process would keep a large one on disk.
            if self._connection is not None:
                await self._connection.finish()
        finally:
            if self._connection is not None:
                self._connection.abort()

    async def _leave_to_others(self, message: Message, refusal: TooManyConnections) -> None:
        """Leave the work to the processes that have connections, for as long as there are any."""
        io, claim = self._io, self._claim_on(message)
        assert claim is not None  # Only spooled mail is left to others.
        self._refusals += 1
        pause = _PAUSES.pause(self._refusals)
        log.warning("the next hop refused one more connection", reason=refusal.text, retry_in=pause)
        until = io.now() + pause
        claim.refused_beside = self._hop.connections
        try:
            io.fail(refusal)
            while self._hop.connections and io.now() < until and not io.stopping:
                await io.wait(Bell(), 0.1)
        finally:
            claim.refused_beside = 0

    async def _deliver(self, message: Message) -> None:
        claim = self._claim_on(message)
        if claim is not None and self._io.stopping:
            raise Withdrawn
        if message.large:
            start = await anyio.to_thread.run_sync(next, message.blocks(), b"")
        else:
            start = message.body
        delivery = Delivery(message, start, whole=claim is None)
        if claim is not None:
            claim.delivery = delivery
        await self._try_hops(delivery, claim)
        if delivery.succeeded:
            self._hop.has_taken_mail, self._hop.failures = True, 0
            return
        if any(fate.state == "delivered" for fate in delivery.outcomes.values()):
            self._hop.has_taken_mail = True
        if delivery.login_demanded and not self._hop.has_taken_mail:
            raise LoginDemanded(delivery.outcomes)
        raise Undelivered(delivery.outcomes)

    async def _try_hops(self, delivery: Delivery, claim: ClaimedMessage | None) -> None:
        """Give every recipient an outcome, or raise Unreachable if no hop has answered for any."""
        passed_on: dict[str, Outcome] = {}  # These stand, unless a spare answers.
        why = "the next hop hung up again and again"
        try:
            for _ in range(MAX_CONNECTIONS_FOR_MESSAGE + len(self._hops) - 1):
                is_over = await self._attempt(delivery, claim)
                if len(self._hops) > 1 and (refusals := delivery.turned_away()):
                    if self._hop.has_spare:
                        passed_on |= refusals
                        delivery.reopen(refusals)
                        self._leave_to_spare(next(iter(refusals.values())).reason)
                        continue
                    self._end_pauses()
                if is_over:
                    return
        except Unreachable as error:
            is_busy = isinstance(error, TooManyConnections)  # Another process can reach the spare.
            if not delivery.outcomes and (is_busy or not passed_on):
                raise
            why = error.text
        delivery.outcomes = passed_on | delivery.outcomes
        delivery.break_off(why, dot_sent=False)

    def _leave_to_spare(self, reason: str) -> None:
        assert self._connection is not None
        if self._connection.usable:
            self._connection.quit()
        self._hop.set_aside(reason)

    def _end_pauses(self) -> None:
        """With none to spare, each hop deserves the next try."""
        for hop in self._hops:
            hop.set_aside_until = 0.0

    async def _attempt(self, delivery: Delivery, claim: ClaimedMessage | None) -> bool:
        """Returns whether every recipient now has an outcome."""
        connection = self._connection
        fresh = False
        if connection is None or not connection.usable or self._hop is not self._hops[0]:
            self._connection = await self._connect(may_yield=claim is not None)
            fresh, connection = self._connection is not connection, self._connection
        if claim is not None:
            if claim.is_recalled() and not delivery.outcomes:  # Or those would be forgotten.
                raise Withdrawn
            claim.began, claim.hang_up = time.monotonic(), connection.hang_up
        known = len(delivery.outcomes)
        try:
            await connection.deliver(delivery)
        except SpoolError:
            connection.abort()  # With no final dot, the next hop drops what it has.
            raise
        except (OSError, ProtocolError) as error:
            connection.abort()
            if claim is not None and claim.is_put_off:
                raise Withdrawn from None
            if not (fresh or delivery.committed):
                return False  # A kept connection may have died unnoticed, and that is no attempt.
            delivery.note_refusals(connection.last_replies)
            may_have_it = delivery.committed and connection.dot_sent
            if self._hop.has_spare and not may_have_it and len(delivery.outcomes) == known:
                delivery.reopen()
                self._leave_to_spare(reason_for(error))
                return False
            # A hop may hang up as it refuses one recipient. Then the others get a new connection.
            if delivery.committed or len(delivery.outcomes) == known:
                delivery.break_off(reason_for(error), dot_sent=connection.dot_sent)
        finally:
            if claim is not None:
                claim.hang_up = None
        return len(delivery.outcomes) == len(delivery.message.recipients)

    async def _connect(self, *, may_yield: bool) -> HopConnection:
        """A connection to the first hop that answers. That may be the one that it already has."""
        kept = self._connection if self._connection and self._connection.usable else None
        for hop in self._hops:
            if kept is not None and hop is self._hop:
                return kept
            if hop.has_spare and not hop.take_turn():
                continue
            try:
                connection = await HopConnection.open(self._io, hop)
            except Unreachable as error:
                if hop.connections and may_yield and kept is None:
                    self._hop = hop
                    raise TooManyConnections(error.text) from error
                if not hop.has_spare:
                    self._end_pauses()
                    raise
                hop.set_aside(error.text)
            else:
                if kept is not None:
                    kept.quit()
                self._hop, self._refusals = hop, 0
                hop.answered()
                return connection
        raise AssertionError("the last hop is always tried")

    def _claim_on(self, message: Message) -> ClaimedMessage | None:
        for receipt in self._io.receipts():
            claim = receipt.tag
            if isinstance(claim, ClaimedMessage) and claim.message.id == message.id:
                return claim if claim.message.recipients == message.recipients else None
        return None
