"""Finding a message that kills its workers, although the broker says only that it is redelivered.

A copy with a count would lose its place in the queue, after every restart. So the counts are kept
beside it. Before a worker tries redelivered messages, it puts a *note* in QUEUE.suspects, with the
deaths that each will have seen if it dies now. It takes that note itself, and acknowledges it when
they are settled. So only a dead worker's note is there for others to read.

A count that is lost only puts off the finding, so no failure here stops the work.
"""

import json
from collections.abc import Callable
from hashlib import blake2b
from math import inf
from time import monotonic
from typing import Any, Final
from uuid import uuid4

import pika

from ...extend import Login
from .connection import Connection, Outgoing
from .server import AmqpError, AmqpUnavailable

DEATHS_BEFORE_SEARCH: Final = 2  # then a message is tried alone
FATAL: Final = DEATHS_BEFORE_SEARCH + 2  # one death alone may be chance
_MOST: Final = 1000  # messages in a note
_ANSWER_SECONDS: Final = 2.0  # a broker that is short of memory takes no note until we consume
_REST_SECONDS: Final = 30.0
_ARGUMENTS: Final = {"x-queue-type": "classic", "x-expires": 7 * 86_400_000, "x-max-length": 1000}

Deaths = dict[str, int]  # by the marks of messages


def mark_of(message_id: object, body: bytes) -> str:
    digest = blake2b(repr(message_id).encode(), digest_size=8)
    digest.update(body)
    return digest.hexdigest()


class Suspects:
    def __init__(self, server: Login, queue: str, warn: Callable[..., None]) -> None:
        self._server, self._queue, self._warn = server, f"{queue}.suspects", warn
        self._writer = uuid4().hex
        self._connection: Connection | None = None  # its own, since a refusal ends it
        self._marks: dict[int, str] = {}  # of the messages that are watched, by their ids
        self._deaths: dict[int, int] = {}  # before this worker had them
        self._tried: set[int] = set()
        self._our_tag: int | None = None
        self._rests_until = 0.0

    @property
    def is_working(self) -> bool:
        return monotonic() >= self._rests_until

    @property
    def has_room(self) -> bool:
        return len(self._marks) < _MOST and self.is_working

    async def watch(self, marks: dict[int, str]) -> dict[int, int]:
        """Returns the deaths of those that must be tried alone. The rest are about to be tried."""
        self._marks |= marks
        await self._write_note()
        return {id: n for id in marks if (n := self._deaths.get(id, 0)) >= DEATHS_BEFORE_SEARCH}

    async def note_tried(self, ids: list[int]) -> None:
        if first := (self._deaths.keys() & ids) - self._tried:
            self._tried |= first
            await self._write_note()

    def forget(self, ids: list[int]) -> None:
        if self._marks:
            for id in self._marks.keys() & ids:
                del self._marks[id]
                self._deaths.pop(id, None)
                self._tried.discard(id)
            if not self._marks:
                self._withdraw_note()

    async def close(self) -> None:
        if (connection := self._connection) is not None and connection.error is None:
            self._withdraw_note()
            connection.close()
            await connection.closed()

    def _withdraw_note(self) -> None:
        tag, self._our_tag = self._our_tag, None
        if tag is not None and self._connection is not None:
            self._connection.tell(lambda channel: channel.basic_ack(tag))

    async def _write_note(self) -> None:
        if not self.is_working:
            return
        try:
            if self._connection is None or self._connection.error is not None:
                self._connection, self._our_tag = Connection(self._server, _ANSWER_SECONDS), None
                await self._connection.opened()
                await self._connection.declare(self._queue, _ARGUMENTS)
            await self._exchange_notes(self._connection)
        except AmqpError as error:
            may_pass = isinstance(error, AmqpUnavailable) or error.code == "NOT_FOUND"
            self._rests_until = monotonic() + (_REST_SECONDS if may_pass else inf)
            self._warn("a message that kills its worker would not be found", reason=str(error))

    async def _exchange_notes(self, connection: Connection) -> None:
        """Take over what the dead say of our messages, and leave the rest for other workers."""
        theirs: Deaths = {}
        tags, _ = await self._take_notes(connection, theirs)
        ours: Deaths = {}
        for id, mark in self._marks.items():
            deaths = self._deaths.setdefault(id, theirs.get(mark, 0))
            if deaths < DEATHS_BEFORE_SEARCH:
                self._tried.add(id)
            ours[mark] = max(ours.get(mark, 0), deaths + (id in self._tried))
        await self._publish(connection, ours, self._writer)
        more, our_tag = await self._take_notes(connection, theirs)
        if rest := [(mark, n) for mark, n in theirs.items() if mark not in ours]:
            await self._publish(connection, dict(rest[-10 * _MOST :]), None)
        self._withdraw_note()
        self._our_tag = our_tag
        spent = {*tags, *more} - {our_tag}
        connection.tell(lambda channel: [channel.basic_ack(tag) for tag in spent])
        if not self._marks:  # they were settled meanwhile
            self._withdraw_note()

    async def _take_notes(
        self, connection: Connection, theirs: Deaths
    ) -> tuple[list[int], int | None]:
        """Add to `theirs`. Returns the tags of all, and of our own, which is no sign of death."""
        tags, our_tag = [], None
        while (note := await connection.get(self._queue)) is not None:
            method, properties, body = note
            tags.append(method.delivery_tag)
            if properties.message_id == self._writer:
                our_tag = method.delivery_tag
            else:
                theirs |= {mark: max(n, theirs.get(mark, 0)) for mark, n in _read(body).items()}
        return tags, our_tag

    async def _publish(self, connection: Connection, deaths: Deaths, writer: str | None) -> None:
        properties = pika.BasicProperties(message_id=writer)  # not kept if the broker restarts
        note = Outgoing("", self._queue, json.dumps(deaths).encode(), properties)
        for error in (await connection.publish([note], mandatory=True)).values():
            connection.close()  # and declare the queue again, in case it has expired
            raise AmqpUnavailable(str(error))


def _read(body: bytes) -> Deaths:
    try:
        note: Any = json.loads(body)
        return {mark: int(deaths) for mark, deaths in note.items()}
    except (ValueError, TypeError, AttributeError):
        return {}
