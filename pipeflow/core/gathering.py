"""Filling a batch by callback, so that a record costs the batch's stage no step."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import inf
from typing import Any, Final

from .io import IO
from .lifecycle import Life
from .link import EMPTY, Link
from .receipts import Claim
from .shares import NO_HOLD, Hold
from .stage import Stage
from .waiting import Bell, Waiter

_RUNNING: Final = Life.RUNNING


class Gathered(Waiter):
    """Records that a stage has taken for one batch, with a share in the receipts of each.

    The stage must then say what became of them: by `hold`, `holds`, `deliver` or `write_each`.
    If it ends first, they are abandoned.
    """

    __slots__ = ("_claims", "_deadline", "_is_taking", "_link", "_size", "_stage", "records")
    _link: Link
    _size: int
    _deadline: float

    def __init__(self, io: IO[Any, Any]) -> None:
        self._stage = stage = io._stage
        super().__init__(stage.dispatcher)
        self.records: list[Any] = []
        self._claims: list[Claim | None] = []
        self._is_taking = False
        stage.get_shares().queued[self._claims.__iter__] = None

    async def fill(self, size: int, deadline: float = inf, bell: Bell | None = None) -> bool:
        """Take records until there are `size`, or `bell` may have rung.

        False if the batch is to go as it is: for end of file, for `deadline`, or to be flushed.
        """
        stage, self._size, self._deadline = self._stage, size, deadline
        stage.put_down(None)
        while len(self.records) < size:
            if bell is None:
                await stage.let_loop_run()  # a ring in the meantime would be lost
            await stage.check()
            self._link = link = stage.inputs[0]
            must_flush, stage.must_flush = stage.must_flush and bool(self.records), False
            if stage.life.finishing or (link.record is EMPTY and (must_flush or self._is_over())):
                return False
            link.reader, self.parked = self, True
            try:
                self.wake()
                if self.parked:
                    await stage.wait(bell=bell, deadline=deadline)
            finally:
                self.parked = False
                if link.reader is self:
                    link.reader = None
            if bell is not None:
                break
        return True

    def _is_over(self) -> bool:
        deadline = self._deadline
        return self._link.ended or (deadline != inf and self.dispatcher.loop.time() >= deadline)

    def wake(self) -> None:
        if self._is_taking or not self.parked:
            return
        stage, link, records = self._stage, self._link, self.records
        self._is_taking = True  # as a producer may write its next record within `take`
        while stage.life is _RUNNING and link.reader is self and len(records) < self._size:
            if link.record is not EMPTY:
                records.append(link.record)
                self._claims.append(link.take())
            elif self._is_over():
                break
            else:
                self._is_taking = False
                return
        self._is_taking = self.parked = False
        stage.nudge()

    def run_now(self) -> None:
        """`wake` for a writer that goes straight on, written flat: it gains two fifths."""
        link, records = self._link, self.records
        if link.writer or self._is_taking or link.record is EMPTY or len(records) + 1 >= self._size:
            self.wake()
        elif self.parked and self._stage.life is _RUNNING:
            records.append(link.record)
            self._claims.append(link.claim)
            link.record, link.claim = EMPTY, None
            link.consumed += 1

    def hold(self) -> Hold:
        """One hold on them all."""
        claims = tuple(self._one_share_each())
        hold = self._stage.get_shares().keep(Claim(claims)) if claims else NO_HOLD
        for claim in claims:
            claim.finish()
        return hold

    def holds(self) -> list[Hold]:
        """A hold on each."""
        keep = self._stage.get_shares().keep
        return [NO_HOLD if claim is None else keep(claim) for claim in self._leave_queue()]

    def reach_end(self) -> None:
        for claim in filter(None, set(self._claims)):
            claim.reach_end()

    def deliver(self) -> None:
        """They have all reached their end here."""
        for claim in self._one_share_each():
            claim.reach_end()
            claim.finish()

    async def write_each(self, results: Iterable[Any]) -> None:
        """Write a result for each record, with that record's receipts."""
        stage, claims = self._stage, self._claims
        output = stage.io.output
        claims.reverse()
        stage.put_down(None)
        for result in results:
            if (claim := claims.pop()) is None:
                await output(result)
            else:
                stage.give(claim)
                await output(result)
                stage.put_down(0)
        self._leave_queue()

    def _leave_queue(self) -> list[Claim | None]:
        del self._stage.get_shares().queued[self._claims.__iter__]
        return self._claims

    def _one_share_each(self) -> list[Claim]:
        """Neighbours often have the same claim."""
        counts = Counter(filter(None, self._leave_queue()))
        for claim, shares in counts.items():
            claim._count -= shares - 1
        return list(counts)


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
        self._stage.nudge()

    def run_now(self) -> None:
        link = self._link
        if link.claim is None and self._stage.life is _RUNNING and self._take(link.record):
            link.consume()
        else:
            self.wake()
