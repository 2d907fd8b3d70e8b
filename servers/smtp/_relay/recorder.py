"""The part of a relay that talks to the spool: it records results, and claims more."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import anyio
import anyio.lowlevel

import pipeflow as pf
from pipeflow.extend import Delay, Group, Helper, Logger, Nudge, builtin, named

from .._errors import DamagedSpool, SpoolError
from .._message import Message
from .allowance import Allowance
from .attempts import ClaimedMessage, Tally
from .backoff import HopBackoff
from .claims import SpoolClaims
from .queue import RouteQueue
from .routes import DEFAULT, Rate, Route, Routes, RouteTable
from .shares import Shares

log = Logger("pipeflow.smtp")

POLL = 0.1  # How soon mail that another process has spooled is seen.
GATHER = 0.02  # How long a result may wait for others, to share their transaction.
BREATH = 0.002  # Between transactions that could follow at once, so that a receiver gets its turn.


@dataclass(frozen=True)
class Routing:
    """What `relay_pipeline` tells its source about the pipelines that the mail goes to."""

    shares: Shares | None = None
    routes: Routes | None = None
    outlet: Callable[[Route], tuple[pf.Flow[Message, Any], Shares | None]] | None = None


@builtin("route", delay=Delay.NONE, inputs=0, effects=True, acknowledges=True, in_specs=False)
async def _route(io: pf.IO[Any, Message], queue: RouteQueue) -> None:
    await queue.deal(io)


class Recorder:
    """A helper of the `spooled` stage, which writes the mail of `own`. It runs the other routes."""

    _claims: SpoolClaims

    def __init__(
        self,
        io: pf.IO[Any, Message],
        claims: AbstractContextManager[SpoolClaims],
        routing: Routing,
        tally: Tally,
        first_retry: float,
        *,
        once: bool,
        access_log: bool,
    ) -> None:
        self._routing, self._tally, self._first_retry = routing, tally, first_retry
        self._once, self._access_log = once, access_log
        self._nudge = Nudge()
        self._polling = False
        self._table = RouteTable()
        self._queues: list[RouteQueue] = []  # Those of routes that have gone too, until they end.
        self._routes: dict[str, tuple[Route, RouteQueue]] = {}
        self._throttled: dict[RouteQueue, Group] = {}
        self.own = self._add_queue(DEFAULT, routing.shares)
        self.helper = Helper(io, "spool recorder", lambda: self._run(claims))

    def _add_queue(self, name: str, shares: Shares | None, rate: Rate | None = None) -> RouteQueue:
        tally = self._tally.routes.setdefault(name, Tally())
        tally.unreachable = None
        backoff = HopBackoff(self._first_retry, name, tally)
        allowance = None if rate is None else Allowance(rate)
        queue = RouteQueue(
            backoff, shares, allowance, self._wake, once=self._once, access_log=self._access_log
        )
        self._queues.append(queue)
        return queue

    def _wake(self, urgent: bool) -> None:
        if urgent or self._polling:
            self._polling = False
            self._nudge.give()

    async def _run(self, claims: AbstractContextManager[SpoolClaims]) -> None:
        async with self.helper.opened(claims) as self._claims:
            try:
                await self._exchange_until_ended()
            finally:
                # However we end, what was delivered must not be sent again.
                if any(queue.finished for queue in self._queues):
                    await self._exchange(claiming=False)
                for queue in self._queues:
                    await self._release(queue, len(queue.held_back))

    async def _exchange_until_ended(self) -> None:
        claims, queues = self._claims, self._queues
        while not all(queue.ended for queue in queues):
            self._follow_routes()
            try:
                idle = await self._exchange(claiming=True)
                for queue in list(queues):
                    idle = not await self._tend(queue) and idle
                more_to_free = idle and await self.helper.in_thread(claims.reclaim)
            except SpoolError as error:
                if self._once or isinstance(error, DamagedSpool):
                    raise
                # Send no more until we can say what was sent: it would all go twice.
                log.error("cannot update the spool", reason=str(error))
                for queue in queues:
                    queue.put_back()
                await anyio.sleep(1)
                continue
            if idle and self._once and not more_to_free:
                self.own.close()
            may_be_done = self._once and not (idle or self._has_work())
            if claims.unfinished or any(q.expiry_due and not q.under_way for q in queues):
                await anyio.sleep(BREATH)
            elif more_to_free or may_be_done:
                await anyio.lowlevel.checkpoint()
            else:
                self._polling = not any(queue.busy for queue in queues)
                await self._nudge.wait(POLL if self._polling else GATHER)

    def _follow_routes(self) -> None:
        """Have a pipeline for each route that the file has now, for as long as `own` is open."""
        routes, outlet = self._routing.routes, self._routing.outlet
        if self.own.closed:
            for _, queue in self._routes.values():
                queue.close()
        elif routes is not None and outlet is not None and routes.table is not self._table:
            table = self._table = routes.table
            for queue in self._queues:
                queue.put_back()
            before, self._routes = self._routes, {}
            self.own.number = table.numbers[0]
            for number, route in zip(table.numbers[1:], table.routes, strict=True):
                if route.name in before and before[route.name][0] == route:
                    queue = before.pop(route.name)[1]  # With its connections and its allowance.
                else:
                    flow, shares = outlet(route)
                    queue = self._add_queue(route.name, shares, route.rate)
                    group = self.helper.io.addpipe(
                        named(_route(queue), f"route {route.name}") | flow
                    )
                    if route.rate is not None:
                        self._throttled[queue] = group
                queue.number, self._routes[route.name] = number, (route, queue)
            for name, (_, queue) in before.items():
                queue.close()
                if name not in self._routes:
                    del self._tally.routes[name]
        for queue in [q for q in self._throttled if q.closed and q.only_waiting]:
            self._throttled.pop(queue).cancel(pf.Unfinished("the route has ended"))
            queue.ended = True  # Its last message need not wait at the throttle.

    async def _exchange(self, *, claiming: bool) -> bool:
        """Record results and claim more. Returns whether there was nothing at all to do."""
        claims, queues = self._claims, list(self._queues)
        if claims.notes.retry_asked():
            for queue in queues:
                queue.backoff.end_pause()
        results = [(queue, queue.finished) for queue in queues if queue.finished]
        finished = [claim for _, some in results for claim in some]
        for queue, _ in results:
            queue.finished = []
        if claims.notes.recalled:  # What is claimed again will be read afresh.
            claims.notes.recalled.difference_update(claim.key for claim in finished)
        under_way = self._has_work()
        asking = [queue for queue in queues if claiming and not queue.closed]
        demands = [queue.demand() for queue in asking]
        try:
            await self.helper.in_thread(claims.exchange, finished, demands, self._table)
        except SpoolError:
            for queue, some in results:
                queue.finished += some
            raise
        except anyio.get_cancelled_exc_class():
            for queue, some in results:  # It may not have run, and only a success is safe twice.
                queue.finished += [claim for claim in some if claim.error is None]
            raise
        for queue, demand in zip(asking, demands, strict=True):
            queue.supplied(demand)
        for queue, some in results:
            self._count(queue, some)
        self._tally.failed += claims.damaged
        claims.damaged = 0
        faults = (tally.unreachable for tally in self._tally.routes.values())
        self._tally.unreachable = next(filter(None, faults), None)
        return not (under_way or finished or claims.unfinished or any(d.claims for d in demands))

    def _has_work(self) -> bool:
        return any(queue.under_way or queue.waits_for_rate for queue in self._queues)

    def _count(self, queue: RouteQueue, claims: list[ClaimedMessage]) -> None:
        results = [claim.result for claim in claims]
        if "deferred" in results:
            queue.recorded(claims)
        for tally in self._tally, queue.backoff.tally:
            tally.delivered += results.count("delivered")
            tally.deferred += results.count("deferred")
            tally.failed += results.count("failed")

    async def _tend(self, queue: RouteQueue) -> bool:
        """See to a route that is in trouble, or has been. Returns whether the spool changed."""
        backoff = queue.backoff
        if queue.ended and not queue.finished and queue is not self.own:
            await self._release(queue, len(queue.held_back))
            self._queues.remove(queue)
            self._throttled.pop(queue, None)
        elif queue.expiry_due and not queue.under_way:
            queue.expiry_due = False
            if backoff.fault and backoff.down:
                expired = await self.helper.in_thread(
                    self._claims.expire, queue.number, backoff.fault
                )
                self._count(queue, expired)
                queue.expiry_due = bool(expired)
                return bool(expired)
        elif queue.held_back and backoff.fault is None:
            await self._release(queue, len(queue.held_back))
            return True
        elif queue.held_back and not (queue.under_way or backoff.pausing or self._once):
            await self._release(queue, 1)  # As a probe.
        return False

    async def _release(self, queue: RouteQueue, count: int) -> None:
        if keys := list(islice(queue.held_back, count)):
            await self.helper.in_thread(self._claims.release, keys)
            for key in keys:
                del queue.held_back[key]
