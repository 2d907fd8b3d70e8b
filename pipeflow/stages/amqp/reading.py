"""`amqpread`: a consumer of one queue.

A delivery can be acknowledged only on the connection that it came by. When that is lost, the broker
delivers the message again, perhaps while the first copy is still being worked on. The first copy is
then an *orphan*. If the two are known to be one message, the orphan takes over the new delivery, so
the work is not repeated.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Final, NamedTuple

import anyio
import pika

from ...extend import DeadLetter, Logger, Login, Nudge, Subscription, Words, from_any_thread
from .connection import ACK_TIMEOUT, Connection, Outgoing
from .message import Message
from .server import AmqpError, AmqpUnavailable
from .suspects import FATAL, Suspects, mark_of

MAX_PREFETCH: Final = 65_535
_FAILURES: Final = "pipeflow-failures"  # a header: the attempts of earlier runs
_ORIGIN: Final = "pipeflow-origin"  # a header: the exchange and routing key, which a copy loses
_RETURNS: Final = "x-delivery-count"  # a header, in which a quorum queue counts a message's returns
_COUNTS: Final = _RETURNS, "x-acquired-count"  # the headers that change with each delivery
_MOST_RETURNS: Final = 10  # well short of the 20 after which RabbitMQ 4 drops a message
_ORPHAN_SECONDS: Final = 5.0
_FILLING_SECONDS: Final = 0.1
_SHRINK_SECONDS: Final = 2.0
_SETTLING_SECONDS: Final = 0.02  # for a delivery that has left the queue, but is not here yet


@dataclass(frozen=True)
class Settings:
    server: Login
    queue: str
    dead: str
    declare: str
    prefetch: int | None
    envelope: bool
    timeout: float

    @property
    def kind(self) -> dict[str, Any]:
        return {"x-queue-type": "quorum" if self.declare == "quorum" else "classic"}

    @property
    def delivery_limit(self) -> dict[str, Any]:
        """So the broker sets aside a message that kills its consumers, and does not drop it."""
        return {
            "x-delivery-limit": 20,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.dead,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",  # which that strategy needs
        }


class Received(NamedTuple):
    method: Any
    properties: Any
    body: bytes

    @property
    def likeness(self) -> Hashable:
        """All that a handler could tell two messages apart by."""
        own = self.properties.headers or {}
        headers = sorted(repr(each) for each in own.items() if each[0] not in _COUNTS)
        properties = repr(vars(self.properties) | {"headers": headers})
        return self.method.exchange, self.method.routing_key, properties, self.body

    @property
    def origin(self) -> list[str]:
        """The exchange and routing key with which it was first published."""
        match (self.properties.headers or {}).get(_ORIGIN):
            case [str(exchange), str(routing_key)]:
                return [exchange, routing_key]
        return [self.method.exchange, self.method.routing_key]

    @property
    def failures(self) -> int:
        return self._count(_FAILURES)

    @property
    def returns(self) -> int:
        return self._count(_RETURNS)

    def _count(self, header: str) -> int:
        count = (self.properties.headers or {}).get(header)
        return max(count, 0) if isinstance(count, int) else 0

    def copy_to(self, queue: str, headers: dict[str, Any], **changes: Any) -> Outgoing:
        own = self.properties.headers or {}
        # CC would route the copy elsewhere too, and the broker checks user_id against our login.
        dropped = "CC", *_COUNTS, _FAILURES, _ORIGIN
        kept = {name: value for name, value in own.items() if name not in dropped}
        properties = vars(self.properties) | {"headers": kept | headers, "user_id": None} | changes
        return Outgoing("", queue, self.body, pika.BasicProperties(**properties))


class QueueSubscription(Subscription):
    words = Words("RabbitMQ", "queue")
    log = Logger("pipeflow.amqp")

    def __init__(self, settings: Settings) -> None:
        self.source = settings.queue
        self.envelope = self._with_envelope if settings.envelope else None
        self._settings = settings
        self._connection: Connection | None = None
        self._inbox: deque[Any] = deque()  # which the connection's thread adds to
        self._news = Nudge()
        self._wake = partial(from_any_thread(), self._news.give)
        self._is_awaited = self._joined = False
        self._serial = 0
        self._taken: dict[int, Received] = {}  # by serial numbers of ours
        self._tags: dict[int, int] = {}  # of those that came by the present connection
        self._unacknowledged: dict[int, None] = {}  # tags, in order
        self._orphans: dict[Hashable, list[int]] = {}
        self._finished_orphans: set[int] = set()
        self._suspects = Suspects(settings.server, settings.queue, self.warn)
        self._unconfirmed = 0
        self._consumer_tag: str | None = None
        self._prefetch = 0
        self._latest_tag = self._earlier_tag = 0  # the second is the last of earlier consumers'
        self._pausing_acks = anyio.Lock()
        self._publishing = anyio.Lock()  # a connection follows one batch at a time
        self._needed_at = self._orphans_until = 0.0

    @asynccontextmanager
    async def leaving(self) -> AsyncIterator[None]:
        try:
            yield
            if self._connection is not None and self._connection.error is None:
                await self._count_ready()  # which is answered after the acknowledgements
        finally:
            if self._connection is not None:
                self._connection.close()
            await self._suspects.close()
        if self._connection is not None and self._joined:
            await self._connection.closed()

    def _open_connection(self) -> Connection:
        if self._connection is None:
            raise AmqpUnavailable(f"RabbitMQ at {self._settings.server} has not been reached")
        return self._connection

    # Getting messages

    async def join(self) -> None:
        settings = self._settings
        if self._connection is not None:
            self._connection.close()
            self._make_orphans(self._connection.error)
        self._inbox, self._consumer_tag, self._prefetch = deque(), None, 0
        self._latest_tag = 0
        connection = self._connection = Connection(settings.server, settings.timeout, self._wake)
        await connection.opened()
        if settings.declare == "quorum":
            await connection.declare(settings.dead, settings.kind)
            await connection.declare(settings.queue, settings.kind | settings.delivery_limit)
        elif settings.declare == "classic":
            await connection.declare(settings.queue, settings.kind)
        try:
            await self._set_prefetch(1)
        except AmqpError as error:
            if error.code != "NOT_FOUND":
                raise
            if self._joined:  # its node may be on its way back
                raise AmqpUnavailable(str(error), error.code) from None
            raise AmqpError(f"{error}; to make it, give declare=quorum", error.code) from None
        self._joined, self._unconfirmed = True, 0
        self._orphans_until = anyio.current_time() + _ORPHAN_SECONDS

    def _make_orphans(self, error: AmqpError | None) -> None:
        self._unacknowledged = {}
        if not self._tags:
            return
        # Work that outlasts the broker's timeout could never end, unless its copy were known.
        by_content = error is not None and error.code == ACK_TIMEOUT
        self._orphans = {
            likeness: open_ids
            for likeness, ids in self._orphans.items()
            if (open_ids := [id for id in ids if id in self._taken])
        }
        self._finished_orphans.clear()
        lost = []
        for id in self._tags:
            if by_content or self._taken[id].properties.message_id is not None:
                self._orphans.setdefault(self._taken[id].likeness, []).append(id)
            else:
                lost.append(id)
        self._tags = {}
        self.consumer.give_up(lost)

    async def _set_prefetch(self, count: int) -> None:
        """Let the broker send about two fetches more than we hold, and so leave the rest to others.

        It fixes a consumer's prefetch count at the start, so to change that we begin anew.
        """
        now, wanted = anyio.current_time(), min(len(self._taken) + 2 * count, MAX_PREFETCH)
        if 4 * wanted > self._prefetch:
            self._needed_at = now
        is_right = wanted <= self._prefetch and now < self._needed_at + _SHRINK_SECONDS
        if self._prefetch and (is_right or self._settings.prefetch):
            return
        prefetch = self._settings.prefetch or min(wanted * 3 // 2, MAX_PREFETCH)
        # A quorum queue takes back what is on its way to a cancelled consumer, and so reorders it.
        async with self._pausing_acks:
            if not self._prefetch or await self._has_no_more_coming(prefetch < self._prefetch):
                await self._subscribe(prefetch)
                self._needed_at = now

    async def _has_no_more_coming(self, even_if_idle: bool) -> bool:
        if self._is_prefetch_full():
            return True
        if not await self._count_ready():
            return even_if_idle and not self._inbox
        with anyio.move_on_after(_FILLING_SECONDS):
            while not self._is_prefetch_full():
                await anyio.sleep(0.002)
        return self._is_prefetch_full()

    def _is_prefetch_full(self) -> bool:
        waiting = [method.delivery_tag for method, _, _ in self._inbox.copy()]
        tags = [*self._unacknowledged, *waiting]
        return sum(tag > self._earlier_tag for tag in tags) >= self._prefetch

    async def _subscribe(self, prefetch: int) -> None:
        self._earlier_tag = self._latest_tag
        connection, old = self._open_connection(), self._consumer_tag
        on_delivery = partial(self._on_delivery, connection, self._inbox)

        def begin_anew(channel: Any, reply: Callable[[Any], None]) -> None:
            if old is not None:
                channel.basic_cancel(old, callback=lambda _: None)
            channel.basic_qos(prefetch_count=prefetch)
            channel.basic_consume(self.source, on_delivery, callback=reply)

        self._consumer_tag = (await connection.ask(begin_anew)).method.consumer_tag
        self._prefetch = prefetch

    def _on_delivery(self, connection: Connection, inbox: deque[Any], _: Any, *parts: Any) -> None:
        self._latest_tag = parts[0].delivery_tag
        inbox.append(parts)
        if self._is_awaited:
            self._is_awaited = False
            connection.loop.call_later(0, self._wake)  # after the rest of what has been read

    async def fetch(self, count: int, wait: float) -> dict[int, bytes | None]:
        connection, inbox = self._open_connection(), self._inbox
        await self._set_prefetch(count)
        self._is_awaited = True
        if not inbox and connection.error is None:
            await self._news.wait(wait or _SETTLING_SECONDS)
        self._is_awaited = False
        if connection.error is not None:
            if connection.error.code == "NOT_FOUND":  # joining will say whether it is for good
                raise AmqpUnavailable(str(connection.error))
            raise connection.error
        # Returned messages come first. After those, a likeness would be some other message's.
        if not inbox[0][0].redelivered if inbox else anyio.current_time() > self._orphans_until:
            self._orphans.clear()
        values: dict[int, bytes | None] = {}
        returned: dict[int, str] = {}
        failed: dict[int, int] = {}
        while inbox and len(values) < count:
            received = Received._make(inbox.popleft())
            method, properties, body = received
            self._unacknowledged[method.delivery_tag] = None
            if self._orphans and method.redelivered and self._give_to_orphan(received):
                continue
            id = self._serial = self._serial + 1
            self._taken[id], self._tags[id], values[id] = received, method.delivery_tag, body
            if method.redelivered and self._suspects.has_room:
                returned[id] = mark_of(properties.message_id, body)
            if properties.headers and received.failures:
                failed[id] = received.failures
        for id, deaths in (await self._suspects.watch(returned) if returned else {}).items():
            del values[id]
            failed.pop(id, None)
            self.consumer.adopt_suspect(id, is_fatal=deaths >= FATAL)
        if worn := {id: failed.get(id, 0) for id in returned if id in values and self._is_worn(id)}:
            for id in await self._send_to_back(worn):
                del values[id]
                failed.pop(id, None)
        for id, failures in failed.items():
            del values[id]
            self.consumer.adopt(id, failures, failed=True)
        return values

    def _is_worn(self, id: int) -> bool:
        """Whether the queue may soon drop it, or has, so that a copy must take its place.

        Without the suspects, only the queue's limit would stop a message that kills its workers.
        """
        received = self._taken.get(id)
        is_near_limit = received is not None and received.returns >= _MOST_RETURNS
        return is_near_limit and self._suspects.is_working

    def _give_to_orphan(self, received: Received) -> bool:
        ids = self._orphans.get(received.likeness, [])
        while ids:
            id = ids.pop(0)
            if not ids:
                del self._orphans[received.likeness]
            if id in self._taken:
                self._taken[id], self._tags[id] = received, received.method.delivery_tag
                return True
            if id in self._finished_orphans:
                self._finished_orphans.remove(id)
                self._send_acks([received.method.delivery_tag])
                return True
        return False

    async def is_exhausted(self) -> bool:
        if self._inbox or await self._count_ready():
            return False
        await anyio.sleep(_SETTLING_SECONDS)
        return not (await self._count_ready() or self._inbox)

    async def _count_ready(self) -> int:
        frame: Any = await self._open_connection().ask(
            lambda channel, reply: channel.queue_declare(self.source, passive=True, callback=reply)
        )
        return int(frame.method.message_count)

    async def retake(self, attempts: dict[int, int]) -> dict[int, bytes | None]:
        await self._suspects.note_tried(list(attempts))
        return {id: self._taken[id].body for id in attempts}

    def _with_envelope(self, id: int, value: Any) -> Message:
        method, properties, _ = received = self._taken[id]
        given = {name: each for name, each in vars(properties).items() if each is not None}
        own = given.pop("headers", {})
        headers = {name: each for name, each in own.items() if name not in (_FAILURES, _ORIGIN)}
        exchange, routing_key = received.origin
        redelivered = method.redelivered or _ORIGIN in own  # a copy is new only to the broker
        return Message(value, headers, given, exchange, routing_key, redelivered)

    def describe(self, id: int) -> str:
        return str(self._taken[id].properties.message_id or f"delivery {id}")

    # Settling them

    async def acknowledge(self, ids: list[int]) -> None:
        async with self._pausing_acks:
            self._acknowledge(ids)

    def _acknowledge(self, ids: list[int]) -> None:
        if (error := self._open_connection().error) is not None:
            self._make_orphans(error)
        self._suspects.forget(ids)
        tags = []
        for id in ids:
            received = self._taken.pop(id)
            if (tag := self._tags.pop(id, None)) is not None:
                tags.append(tag)
                continue
            self._unconfirmed += 1
            if id in self._orphans.get(received.likeness, ()):
                self._finished_orphans.add(id)
        self._send_acks(tags)

    def _send_acks(self, tags: list[int]) -> None:
        """One frame does for all those that come before the oldest which is unfinished."""
        for tag in tags:
            del self._unacknowledged[tag]
        oldest = next(iter(self._unacknowledged), inf)
        leading = max((tag for tag in tags if tag < oldest), default=None)
        others = [tag for tag in tags if tag > oldest]

        def send(channel: Any) -> None:
            if leading is not None:
                channel.basic_ack(leading, multiple=True)
            for tag in others:
                channel.basic_ack(tag)

        if tags:
            self._open_connection().tell(send)

    async def release(self, attempts: dict[int, int]) -> None:
        """Closing gives a message back, but only a copy can carry the count of its failures."""
        copied = {
            id: n for id, n in attempts.items() if (n and id in self._tags) or self._is_worn(id)
        }
        if copied and self._open_connection().error is None:
            await self._send_to_back(copied)
        self._suspects.forget(list(attempts))
        for id in attempts:
            self._taken.pop(id, None)
            self._tags.pop(id, None)

    async def _send_to_back(self, failures: dict[int, int]) -> list[int]:
        """Replace each message with a copy. Returns those whose copies were confirmed."""
        copies = [
            self._taken[id].copy_to(self.source, {_FAILURES: n, _ORIGIN: self._taken[id].origin})
            for id, n in failures.items()
        ]
        refused = await self._publish(copies)
        await self.acknowledge(sent := [id for n, id in enumerate(failures) if n not in refused])
        return sent

    async def _publish(self, copies: list[Outgoing]) -> dict[int, AmqpError]:
        async with self._publishing:
            return await self._open_connection().publish(copies, mandatory=True)

    async def bury(self, letters: list[DeadLetter]) -> None:
        connection, settings = self._open_connection(), self._settings
        await connection.opened()
        await connection.declare(settings.dead, settings.kind)
        copies = []
        for id, attempts, reason in letters:
            facts = {"queue": self.source, "attempts": attempts, "error": reason}
            facts["routing-key"] = self._taken[id].origin[1]
            headers = {f"pipeflow-{name}": fact for name, fact in facts.items()}
            copy = self._taken[id].copy_to(settings.dead, headers, delivery_mode=2, expiration=None)
            copies.append(copy)
        for error in (await self._publish(copies)).values():
            raise AmqpUnavailable(f"a dead letter could not be stored: {error}", error.code)
        await self.acknowledge([letter.id for letter in letters])

    def unconfirmed(self) -> int:
        return self._unconfirmed

    async def lag(self) -> dict[str, int]:
        await self._open_connection().opened()
        return {"": await self._count_ready()}
