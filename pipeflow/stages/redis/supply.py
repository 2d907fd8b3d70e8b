"""Getting entries for `redisread`: retries first, then other consumers' leavings, then new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import anyio

from ...compose.calls.failures import Retry
from ...extend import Bell, Nudge
from ...log import Logger
from .client import client_of
from .group import Group, Names, is_missing
from .ledger import Ledger
from .server import RedisError, RedisUnavailable, Server

log = Logger("pipeflow.redis")

AHEAD_SECONDS: Final = 0.1  # of the pipeline's work in one read, so other consumers get theirs
AHEAD_BYTES: Final = 8 << 20
MAX_WAITING: Final = 10_000
ALONE_SECONDS: Final = 5.0  # at most, since a batch may be waiting for more


@dataclass(frozen=True)
class Settings:
    server: Server
    names: Names
    field: bytes
    decode: Callable[[bytes], Any]
    start: str
    once: bool
    retry: Retry
    claim_after: float
    batch: int
    window: int
    timeout: float

    @property
    def tick(self) -> float:
        """How long a read may block, and so how often we look for entries to claim."""
        return min(self.claim_after / 4, 1.0)

    @property
    def forget_after(self) -> float:
        return 10 * self.claim_after


class Supplier:
    """Fills `ledger.fetched` when the stage asks."""

    def __init__(self, settings: Settings, ledger: Ledger, arrived: Bell, owed: Nudge) -> None:
        self.scope = anyio.CancelScope()
        self.changed = Nudge()
        self.ahead = 1
        self.joined = self.exhausted = False
        self._settings = settings
        self._ledger = ledger
        self._arrived = arrived
        self._owed = owed
        self._asked = False
        self._fits = settings.batch
        self._start = settings.start
        self._cursor: bytes | None = None
        self._scan_at = self._tidy_at = 0.0

    def ask(self) -> None:
        if not self._asked:
            self._asked = True
            self.changed.give()

    def pace(self, entries: int, seconds: float) -> None:
        """The pipeline took `entries` in this time. Idle processes take a few in no time."""
        affordable = int(entries * AHEAD_SECONDS / max(seconds, 1e-6))
        self.ahead = max(1, min(affordable, 4 * entries, self._settings.batch))

    async def run(self) -> None:
        settings = self._settings
        with self.scope:
            async with client_of(settings.server, settings.timeout) as client:
                group = Group(client, settings.names)
                while not self.exhausted:
                    try:
                        await self._join(group)
                        while not self.exhausted:
                            await self._supply(group)
                    except RedisError as error:
                        if not (isinstance(error, RedisUnavailable) or is_missing(error)):
                            raise
                        await client.back_off(error, patient=self.joined and not settings.once)

    async def _join(self, group: Group) -> None:
        if self._start == "$":
            # Fixed now, so that a group that must be made again skips nothing newer.
            self._start = await group.last_id()
        try:
            await self.recover(group)
        except RedisError as error:
            # Not made first: a full Redis refuses that even if the group exists.
            if not is_missing(error):
                raise
            await group.create(self._start)
            if self.joined:
                names = self._settings.names
                log.warning("the group was gone, and was made again", stream=names.stream)
        self.joined = True
        self._cursor, self._scan_at = None, 0.0

    async def recover(self, group: Group) -> None:
        """Adopt what is pending under our name."""
        for id, attempts, released in await group.own():
            if not self.joined:
                self._adopt(id, attempts)
            elif not released:
                # We never saw the reply that held it, so a first delivery was no attempt.
                self._adopt(id, 0 if attempts == 1 else attempts)

    def _adopt(self, id: bytes, attempts: int) -> None:
        self._ledger.adopt(id, attempts)
        if self._ledger.burials:
            self._owed.give()

    async def _supply(self, group: Group) -> None:
        settings, ledger, now = self._settings, self._ledger, anyio.current_time()
        count = min(self.ahead, self._fits)
        until_due = ledger.waiting[0].due - now if ledger.waiting else settings.tick
        if not self._asked:
            await self.changed.wait()
        elif now < ledger.resting_until:
            await self._idle(ledger.resting_until - now)
            self._cursor, self._scan_at = None, 0.0
        elif ledger.is_due(now):
            await self._retry(group, count)
        elif len(ledger.waiting) >= MAX_WAITING:
            await self._idle(until_due)
        elif now >= self._scan_at:
            await self._scan(group, count)
        else:
            await self._read(group, count, min(until_due, settings.tick))

    async def _read(self, group: Group, count: int, wait: float) -> None:
        settings, ledger = self._settings, self._ledger
        if not ledger.quiet:  # something may fail meanwhile, and be due again soon
            wait = min(wait, max(settings.retry.delay / 2, 0.05))
        entries = await group.read(count, 0 if settings.once else wait)
        group.client.all_is_well()
        ledger.receive(entries)
        self._hand_over()
        if settings.once and not entries:
            await self._idle(0)

    async def _idle(self, seconds: float) -> None:
        if self._settings.once:
            self.exhausted = True
            self._arrived.ring()
        else:
            await self.changed.wait(seconds)

    def _hand_over(self) -> None:
        if fetched := self._ledger.fetched:
            size = sum(map(len, filter(None, fetched.values())))
            self._fits = max(1, len(fetched) * AHEAD_BYTES // max(size, 1))
            self._asked = False
            self._arrived.ring()

    async def _scan(self, group: Group, count: int) -> None:
        """Claim only as many as we will soon start, and go on from there next time."""
        settings, now = self._settings, anyio.current_time()
        claimed = await group.claim(settings.claim_after, self._cursor, count)
        for id, attempts, _ in claimed:
            self._adopt(id, attempts)
        if len(claimed) == count:
            self._cursor = claimed[-1].id
            return
        self._cursor, self._scan_at = None, anyio.current_time() + settings.tick
        if now >= self._tidy_at:
            self._tidy_at = now + settings.claim_after
            await group.tidy(settings.forget_after)

    async def _retry(self, group: Group, count: int) -> None:
        ledger = self._ledger
        if ledger.goes_alone(ledger.waiting[0]):
            await self._until_quiet()
        due = ledger.pop_due(anyio.current_time(), count)
        alone = any(map(ledger.goes_alone, due))
        try:
            entries = await group.take([(entry.id, ledger.held[entry.id] + 1) for entry in due])
        except BaseException:
            ledger.put_back(due)
            raise
        ledger.retried(due, entries)
        self._hand_over()
        if alone:
            await self._until_quiet()

    async def _until_quiet(self) -> None:
        with anyio.move_on_after(min(ALONE_SECONDS, self._settings.claim_after)):
            while not self._ledger.quiet:
                await self.changed.wait()
