"""A consumer in a Redis group. It has two connections, so that nothing waits behind a read."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from typing import Any, Final

from ...extend import DeadLetter, Logger, Login, Subscription, Unreadable, Words
from .client import Client
from .group import Group, Names, is_missing
from .server import RedisError

_PAGE: Final = 1000  # entries for one script, during which Redis serves nobody else


class StreamSubscription(Subscription):
    words = Words("Redis", "stream", "an entry", "entries")
    log = Logger("pipeflow.redis")
    hands_back = True
    leaving_seconds = 2.0
    _reading: Group
    _keeping: Group

    def __init__(
        self,
        server: Login,
        names: Names,
        field: str,
        start: str,
        claim_after: float,
        timeout: float,
    ) -> None:
        self.source, self.group = names.stream, names.group
        self.renew_seconds = claim_after / 4
        self.fetch_seconds = min(claim_after / 4, 1.0)  # and so how often we look for any to claim
        self._server = server
        self._names = names
        self._field = field.encode()
        self._start = start
        self._claim_after = claim_after
        self._timeout = timeout
        self._joined = self._read_nothing = False
        self._cursor: bytes | None = None
        self._scan_at = self._tidy_at = 0.0

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Group]:
        async with aclosing(Client(self._server, self._timeout)) as client:
            yield Group(client, self._names)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._connected() as self._reading, self._connected() as self._keeping:
            yield

    @asynccontextmanager
    async def leaving(self) -> AsyncIterator[None]:
        async with self._connected() as self._keeping:
            if self._joined:
                await self._recover(self._keeping)
            yield
            if self._joined:
                await self._keeping.tidy(10 * self._claim_after, leaving=True)

    # Getting entries

    async def join(self) -> None:
        group = self._reading
        if self._start == "$":
            # Fixed now, so that a group that must be made again skips nothing newer.
            self._start = await group.last_id()
        try:
            await self._recover(group)
        except RedisError as error:
            # Not made first: a full Redis refuses that even if the group exists.
            if not is_missing(error):
                raise
            await group.create(self._start)
            if self._joined:
                self.warn("the group was gone, and was made again")
        self._joined = True
        self._cursor, self._scan_at = None, 0.0

    async def _recover(self, group: Group) -> None:
        """Adopt what is pending under our name."""
        for id, attempts, released in await group.own():
            if not self._joined:
                self.consumer.adopt(id, attempts, failed=released and attempts > 0)
            elif not released:
                # We never saw the reply that held it, so a first delivery was no attempt.
                self.consumer.adopt(id, 0 if attempts == 1 else attempts)

    async def fetch(self, count: int, wait: float) -> dict[bytes, bytes | None]:
        self._read_nothing = False
        if monotonic() >= self._scan_at and await self._scan(count):
            return {}
        entries = await self._reading.read(count, wait)
        self._read_nothing = not entries
        return self._values(entries)

    async def is_exhausted(self) -> bool:
        return self._read_nothing

    async def _scan(self, count: int) -> bool:
        """Claim only as many as we will soon start, and go on from there next time."""
        group, now = self._reading, monotonic()
        claimed = await group.claim(self._claim_after, self._cursor, count)
        for id, attempts, released in claimed:
            self.consumer.adopt(id, attempts, failed=released and attempts > 0)
        if len(claimed) == count:
            self._cursor = claimed[-1].id
            return True
        self._cursor, self._scan_at = None, monotonic() + self.fetch_seconds
        if now >= self._tidy_at:
            self._tidy_at = now + self._claim_after
            await group.tidy(10 * self._claim_after)
        return bool(claimed)

    async def retake(self, attempts: dict[bytes, int]) -> dict[bytes, bytes | None]:
        entries = await self._reading.take(attempts.items())
        if deleted := sum(not fields for _, fields in entries):
            self.log.error(
                "pending entries were deleted from the stream before they could be finished",
                stream=self.source,
                entries=deleted,
            )
        return self._values([entry for entry in entries if entry[1]])

    def _values(self, entries: list[Any]) -> dict[bytes, bytes | None]:
        field = self._field
        return {
            id: fields[1] if fields[0] == field else self._find(fields) for id, fields in entries
        }

    def _find(self, fields: list[bytes]) -> bytes | None:
        return dict(zip(fields[::2], fields[1::2], strict=True)).get(self._field)

    def no_value(self) -> Any:
        raise Unreadable(f'the entry has no field "{self._field.decode()}"')

    def describe(self, id: bytes) -> str:
        return id.decode()

    # Settling them

    async def acknowledge(self, ids: list[bytes]) -> None:
        await self._keeping.acknowledge(ids)

    async def release(self, attempts: dict[bytes, int]) -> None:
        await self._keeping.release(attempts.items())
        self._cursor, self._scan_at = None, 0.0  # in case no other consumer wants them

    async def bury(self, letters: list[DeadLetter]) -> None:
        await self._keeping.bury(letters)

    async def renew(self, held: Callable[[], list[bytes]]) -> None:
        ids = held()
        for start in range(0, len(ids), _PAGE):
            if lost := await self._keeping.renew(ids[start : start + _PAGE]):
                self.consumer.give_up(lost)
                self.warn(
                    "another consumer has claimed entries, which may be handled twice; "
                    "this one was blocked or cut off for longer than claim_after",
                    entries=len(lost),
                )

    async def lag(self) -> dict[str, int]:
        lag = await self._keeping.lag()
        return {} if lag is None else {"": lag}
