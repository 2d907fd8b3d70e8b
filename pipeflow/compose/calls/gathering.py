"""Filling a batch by callback, so that a record costs the batch's stage no step."""

from collections.abc import Callable
from math import inf
from typing import Any, Final

from ...core.io import IO
from ...core.lifecycle import Life
from ...core.link import EMPTY
from ...core.receipts import Claim
from ...core.stage import Stage
from ...core.waiting import Bell, Waiter

_RUNNING: Final = Life.RUNNING


async def gather(
    io: IO[Any, Any],
    records: list[Any],
    claims: list[Claim | None],
    size: int,
    deadline: float,
    bell: Bell | None = None,
) -> bool:
    """Read records, and take over their claims, until there are `size` or `bell` may have rung.

    Returns False if no more can come: the input has ended, or `deadline` has passed.
    """
    stage = io._stage
    io.put_down()
    while len(records) < size:
        if bell is None:
            await stage.let_loop_run()  # a ring in the meantime would be lost
        await stage.check()
        link = stage.inputs[0]
        is_over = link.ended or stage.dispatcher.loop.time() >= deadline
        if stage.life.finishing or (link.record is EMPTY and is_over):
            return False
        link.reader = reader = _Reader(stage, records, claims, size, deadline)
        try:
            reader.wake()
            if reader.parked:
                await stage.wait(bell=bell, deadline=deadline)
        finally:
            if link.reader is reader:
                link.reader = None
        if bell is not None:
            break
    return True


async def write_timed_batches(io: IO[Any, list[Any]], size: int, within: float) -> None:
    claims: list[Claim | None] = []
    hand = io._stage.get_hand()
    hand.kept = lambda: filter(None, claims)
    while True:
        records, holds = [await io.read()], [io.hold()]
        await gather(io, records, claims, size, io.now() + within)
        holds += map(hand.keep, filter(None, claims))
        claims.clear()
        await io.output(records, holds=holds)


async def sift(io: IO[Any, Any], take: Callable[[Any], bool], deadline: float) -> None:
    """Offer `take` the records that have no receipts, until it declines one; perhaps not so long.

    The record that it declines is left to be read.
    """
    stage = io._stage
    await stage.check()
    link = stage.inputs[0]
    if link.record is EMPTY and not (link.ended or stage.life.finishing):
        link.reader = sieve = _Sieve(stage, take)
        try:
            await stage.wait(deadline=deadline)
        finally:
            if link.reader is sieve:
                link.reader = None


class _Sieve(Waiter):
    __slots__ = ("_link", "_stage", "_take")

    def __init__(self, stage: Stage, take: Callable[[Any], bool]) -> None:
        super().__init__(stage.dispatcher)
        self._stage, self._link, self._take = stage, stage.inputs[0], take

    def wake(self) -> None:
        if self._stage.awaiting is not None:
            self._stage.awaiting[0].wake()

    def run_now(self) -> None:
        link = self._link
        if link.claim is None and self._stage.life is _RUNNING and self._take(link.record):
            link.consume()
        else:
            self.wake()


class _Reader(Waiter):
    """Takes each record as it comes, and wakes the stage when there is more to do than that."""

    __slots__ = ("_claims", "_deadline", "_is_taking", "_link", "_records", "_size", "_stage")

    def __init__(
        self,
        stage: Stage,
        records: list[Any],
        claims: list[Claim | None],
        size: int,
        deadline: float,
    ) -> None:
        super().__init__(stage.dispatcher)
        self.parked, self._is_taking = True, False
        self._stage, self._link = stage, stage.inputs[0]
        self._records, self._claims, self._size, self._deadline = records, claims, size, deadline

    def wake(self) -> None:
        if self._is_taking or not self.parked:
            return
        stage, link, records = self._stage, self._link, self._records
        self._is_taking = True  # as a producer may write its next record within `consume`
        while stage.life is _RUNNING and link.consumer is stage.streams:
            if link.record is EMPTY:
                deadline = self._deadline
                if link.ended or (deadline != inf and self.dispatcher.loop.time() >= deadline):
                    break
                self._is_taking = False
                return
            records.append(link.record)
            self._claims.append(link.claim)
            link.claim = None
            link.consume()
            if len(records) == self._size:
                break
        self.parked = False
        if stage.awaiting is not None:
            stage.awaiting[0].wake()

    def run_now(self) -> None:
        """`wake` for its commonest case, a writer that goes straight on, written flat."""
        link, records = self._link, self._records
        if link.writer or self._is_taking or link.record is EMPTY or len(records) + 1 >= self._size:
            self.wake()
        elif self.parked and self._stage.life is _RUNNING:
            records.append(link.record)
            self._claims.append(link.claim)
            link.record, link.claim = EMPTY, None
            link.consumed += 1
