"""Broadcast between pipelines, with a bounded backlog for each."""

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import pipeflow as pf
from pipeflow.extend import Bell, builtin

from ._client import Dismissed

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Member(Generic[T]):
    io: pf.IO[T, T]
    backlog: deque[tuple[T, int]] = field(default_factory=deque)  # each with its size
    size: int = 0
    news: Bell = field(default_factory=Bell)


def _size_of(record: object, depth: int = 4) -> int:
    size = sys.getsizeof(record)
    if isinstance(record, str | bytes) or not depth:
        return size
    if isinstance(record, dict):
        parts: Iterable[object] = record.values()
    else:
        parts = (
            record if isinstance(record, list | tuple) else getattr(record, "__dict__", {}).values()
        )
    return size + sum(_size_of(part, depth - 1) for part in parts)


class Hub(Generic[T]):
    """Passes each member's records to the other members, in one order for all.

    When a member is `backlog` records or `max_bytes` behind, speakers wait for it to catch up by
    half. If it has not after `patience` seconds, its pipeline fails with `Dismissed`. A record's
    size is its memory, with that of its items and attributes. A hub belongs to one
    event loop, and so to one worker.
    """

    def __init__(
        self, backlog: int = 1000, patience: float = 0.5, max_bytes: int = 16 << 20
    ) -> None:
        if backlog < 1 or max_bytes < 1 or patience < 0:
            raise ValueError("a hub's backlog and max_bytes are at least 1, and its patience 0")
        self.backlog, self.patience, self.max_bytes = backlog, patience, max_bytes
        self._members: dict[_Member[T], None] = {}
        self._behind: dict[_Member[T], float] = {}
        self._room = Bell()

    def __len__(self) -> int:
        return len(self._members)

    def join(self, *, echo: bool = False) -> pf.Flow[T, T]:
        """A stage that publishes its input and writes what others publish, until its input ends.

        With `echo`, it writes its own records too.
        """
        return _listen(self, echo)

    async def _publish(self, io: pf.IO[T, T], record: T, skip: _Member[T] | None) -> None:
        while self._behind:
            member, due = next(iter(self._behind.items()))
            if io.now() < due:
                await io.wait(self._room, due - io.now())
            else:
                self._leave(member)
                is_large = member.size > self.max_bytes // 2
                limit = f"{self.max_bytes:,} bytes" if is_large else f"{self.backlog} records"
                reason = Dismissed(f"fell {limit} behind")
                member.io.subpipeline.fail(pf.StageError("hub", reason))
        entry = _, size = record, _size_of(record)
        for member in self._members:
            if member is not skip:
                member.backlog.append(entry)
                member.size += size
                member.news.ring()
                if len(member.backlog) >= self.backlog or member.size >= self.max_bytes:
                    self._behind[member] = io.now() + self.patience

    def _has_caught_up(self, member: _Member[T]) -> bool:
        return len(member.backlog) <= self.backlog // 2 and member.size <= self.max_bytes // 2

    def _excuse(self, member: _Member[T]) -> None:
        if self._behind.pop(member, None) is not None:
            self._room.ring()

    def _leave(self, member: _Member[T]) -> None:
        self._members.pop(member, None)
        self._excuse(member)
        member.news.ring()


@builtin("hub", in_specs=False, effects=True, discards_output=True, delay=pf.Delay.MAYBE_ANY)
async def _listen(io: pf.IO[T, T], hub: Hub[T], echo: bool) -> None:
    member = _Member(io)
    hub._members[member] = None
    try:
        io.addpipe("*:" | _speak(hub, member, echo))
        while member.backlog or member in hub._members:
            if not member.backlog:
                await io.wait(member.news)
                continue
            record, size = member.backlog.popleft()
            member.size -= size
            await io.output(record)
            del record  # An idle member should keep nothing alive.
            if hub._behind and hub._has_caught_up(member):
                hub._excuse(member)
    finally:
        hub._leave(member)


@builtin("hub", in_specs=False, effects=True)
async def _speak(io: pf.IO[T, T], hub: Hub[T], member: _Member[T], echo: bool) -> None:
    async for record in io:
        await hub._publish(io, record, None if echo else member)
        io.delivered()
    hub._leave(member)
