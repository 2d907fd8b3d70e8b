"""Collects a pool's results, and puts them back in the order of their inputs.

Each record that an ordered pool deals is a `Job`. All that comes out of a process that delays
nothing belongs to the job that it is busy with. Into any other process the job goes as a marker on
the record: a result shows by its claim whose it is, and the job is done when nothing carries it.
Markers go no further than the collector.

No legal flow can stall here. When the buffer is full a result waits on its link, but never one from
a process that has the oldest job, which could not go on otherwise.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Final

from ...core.lifecycle import Life
from ...core.link import EMPTY, Link
from ...core.receipts import Claim, Marker, unmarked
from ...core.stage import Group, Stage
from ...core.transfers import load
from ...core.waiting import Bell, Waiter
from ...graph.declaration import INPUT
from .bypass import Bypass, bypasses_of

_RUNNING: Final = Life.RUNNING

Result = tuple[Any, Claim | None]  # with a share


class Order:
    """Jobs whose results keep their order: all of a pool's, but for each call with a bypass."""

    __slots__ = ("bypass", "jobs", "kept")

    def __init__(self, bypass: Bypass | None = None) -> None:
        self.bypass = bypass
        self.jobs: deque[Job] = deque()
        self.kept = 0  # jobs that a process has consumed, and still has


class Job(Marker):
    __slots__ = ("done", "kept", "number", "order", "process", "results")
    owner: "Collector"
    order: Order
    number: int

    def __init__(self, collector: "Collector", claim: Claim | None) -> None:
        Marker.__init__(self, collector, claim)
        self.done = self.kept = False
        self.process: Any = None
        self.results: list[Result] | None = None  # that wait for earlier jobs

    def on_gone(self) -> None:
        # Not as soon as it fails: later results would pass before the failure had ended the run.
        self.done = True
        order, jobs = self.order, self.order.jobs
        order.kept -= self.kept
        if jobs[0] is self:
            self.owner.advance(order)
        elif len(jobs) > self.owner.window and jobs[-1] is self and not self.results:
            jobs.pop()  # so that any number can be filtered out while a batch fills


class Outbox(Waiter):
    """As the reader of a process's results, it is woken for each."""

    __slots__ = ("collector", "latest", "link", "process", "queued", "written_for")
    process: Any

    def __init__(self, collector: "Collector", link: Link) -> None:
        super().__init__(collector.dispatcher)
        self.collector, self.link = collector, link
        self.parked, self.queued = True, False
        self.latest: tuple[Claim | None, Job | None, Claim | None] = None, None, None
        self.written_for = -1  # how many its process had consumed at its latest result
        link.set_reader(self)

    def wake(self) -> None:
        self.run_now(False)

    def run_now(self, now: bool = True) -> None:
        if not self.queued:
            self.queued = True
            self.collector.ready.append(self)
            self.collector.pass_on(now)

    def unmarked(self, claim: Claim) -> tuple[Job | None, Claim | None]:
        """The oldest job in a result's claim, and the claim without this pool's jobs."""
        if type(claim) is Job and claim.owner is self.collector:
            return claim, claim.inner
        if claim is not self.latest[0]:  # all that comes of one batch has the same
            jobs, rest = unmarked(claim, self.collector)
            self.latest = claim, min(jobs, key=lambda job: job.number, default=None), rest
        return self.latest[1:]


class Collector(Waiter):
    """As the writer of the pool's output, it is woken when a result has been consumed."""

    def __init__(self, stage: Stage, window: int | None, *, delays: bool) -> None:
        """Without a `window`, results are not ordered. `delays` is of the processes."""
        super().__init__(stage.dispatcher)
        self.stage = stage
        self.parked = True
        self.is_ordered, self.window = window is not None, window or 0
        self.marks = self.is_ordered and delays  # records carry their jobs
        self.order = Order()
        self.bypasses = bypasses_of(stage.pipeline.run)
        self.held = 0  # results that a bypass holds back
        self.is_full = False  # and the dealer waits for `on_room`
        self.on_room: Callable[[], None]
        self.ready: deque[Outbox] = deque()
        self.refused: dict[Outbox, None] = {}  # whose results there was no room to buffer
        self.due: deque[Result] = deque()  # buffered, and their turn has come
        self.buffered = 0  # with those that are due
        self.target = stage.outputs[0]
        self._written_before = self.target.consumed
        self._inherits = stage.get_shares().inherited is not None
        self._spare_streams: list[int] = []
        self._passing = self._ending = False
        self._ended = Bell(self._wakers)
        self._dealing: Group
        stage.get_shares().queued[self._buffered_claims] = None

    @property
    def written(self) -> int:
        return self.target.consumed - self._written_before

    @property
    def is_waiting_for_consumer(self) -> bool:
        """Whether a result is due, behind the one that the consumer has."""
        return bool(self.ready or self.due) and self.target.record is not EMPTY

    async def run(self, dealing: Group) -> None:
        """Wait until the dealer and its processes have ended, and every result has gone."""
        self._dealing, dealing.ended = dealing, self._ended
        try:
            self.target.set_writer(self)
            while dealing.running:
                await self.stage.io.wait(self._ended)
            self._ending = True
            while self.ready or self.refused or self.buffered or self.held:
                await self.stage.io.wait(self._ended)
        finally:
            self.target.set_writer(None)

    def spare_stream(self) -> int:
        return self._spare_streams.pop() if self._spare_streams else len(self.stage.inputs)

    def order_of(self, claim: Claim) -> Order:
        bypass = self.bypasses.get(id(claim.context))
        if bypass is not None and self not in bypass.orders:
            bypass.orders[self] = Order(bypass)
        return self.order if bypass is None else bypass.orders[self]

    def wake(self) -> None:
        if self.ready or self.due:
            self.pass_on(False)

    def advance(self, order: Order) -> None:
        """Its oldest job is done."""
        jobs = order.jobs
        jobs.popleft()
        while jobs:
            oldest = jobs[0]
            if oldest.results is not None:
                self.due += oldest.results
                oldest.results = None
            if not oldest.done:
                break
            jobs.popleft()
        if order.bypass is not None:
            order.bypass.release()
        if self.refused:
            self._look_again(order)
        if self.due or self.ready:
            self.pass_on(False)
        if self.is_full:
            self._make_room()

    def _make_room(self) -> None:
        self.is_full = False
        self.on_room()

    def _look_again(self, order: Order) -> None:
        refused = self.refused
        chosen = dict.fromkeys(islice(refused, max(self.window - self.buffered, 0)))
        process = order.jobs[0].process if order.jobs else None
        if process is not None and process.outbox in refused:
            chosen[process.outbox] = None
        for outbox in chosen if order.jobs else list(refused):
            del refused[outbox]
            self.ready.append(outbox)

    def pass_on(self, now: bool) -> None:
        """Write every result that can be. With `now`, the first one's consumer may run at once."""
        if self._passing:
            return
        self._passing = True
        target, ready, due = self.target, self.ready, self.due
        while (ready or due) and target.record is EMPTY:
            if target.severed or self.stage.life is not _RUNNING:
                break
            if due:
                record, claim = due.popleft()
                self._write(record, claim, now)
                self.buffered -= 1
                if self.refused:
                    self._look_again(self.order)
                if self.is_full:
                    self._make_room()
                continue
            outbox = ready.popleft()
            link = outbox.link
            record, claim = link.record, link.claim
            if record is EMPTY:
                self._note_end(outbox)
                continue
            job = outbox.process.job
            if self.marks:
                job, claim = (None, None) if claim is None else outbox.unmarked(claim)
            if job is None and self.order.jobs:
                job = self.order.jobs[-1]  # Nobody's result, such as a total, goes last.
            if self.bypasses and claim is not None and self._holds_back(outbox, job, claim):
                continue
            if job is not None and job is not job.order.jobs[0]:
                self._buffer(outbox, job, claim)
                continue
            outbox.queued = False
            if claim is not None:
                claim.share()
            link.consume()
            if self._inherits:
                self._write(record, claim, now)
            else:
                target.put(record, claim, now)
            now = False
        self._passing = False
        if self._ending:
            self._ended.ring()

    def _write(self, record: Any, claim: Claim | None, now: bool) -> None:
        if self._inherits:
            hold = None if claim is None else self.stage.get_shares().keep(claim)
            claim = load(self.stage, [hold] if hold else [], None)
            if hold is not None:
                hold.release()
        self.target.put(record, claim, now)

    def _note_end(self, outbox: Outbox) -> None:
        outbox.queued, link = False, outbox.link
        if link.ended and link.reader is outbox:
            link.set_reader(None)
            self.stage.streams.sever(INPUT, link.stream)
            self._spare_streams.append(link.stream)

    def _holds_back(self, outbox: Outbox, job: Job | None, claim: Claim) -> bool:
        if (bypass := self.bypasses.get(id(claim.context))) is None:
            return False
        # A process that delays records may have the earlier job too, behind this result.
        is_early = job is not None and job.order.bypass is bypass and job is not job.order.jobs[0]
        if bypass.must_wait(outbox) or (is_early and not self.marks):
            bypass.hold(outbox)
            return True
        outbox.written_for = outbox.process.inbox.consumed
        return False

    def _buffer(self, outbox: Outbox, job: Job, claim: Claim | None) -> None:
        if self.buffered >= self.window and not self._has_an_oldest_job(outbox.process):
            self.refused[outbox] = None
            self.on_room()  # Its process stays busy, so a pool that has shrunk must use another.
            return
        if job.results is None:
            job.results = []
        job.results.append((outbox.link.record, claim and claim.share()))
        self.buffered += 1
        outbox.queued = False
        outbox.link.consume()

    def _orders(self) -> list[Order]:
        others = (bypass.orders.get(self) for bypass in list(self.bypasses.values()))
        return [self.order, *filter(None, others)]

    def _has_an_oldest_job(self, process: Any) -> bool:
        return any(order.jobs and order.jobs[0].process is process for order in self._orders())

    def _buffered_claims(self) -> Iterator[Claim | None]:
        waiting = [job.results or () for order in self._orders() for job in order.jobs]
        return (claim for results in (self.due, *waiting) for _, claim in results)

    def _wakers(self) -> Iterable[Stage]:
        if self.held:  # by a reader, which is outside the flow
            return ()
        target = self.target
        is_blocked = target.record is not EMPTY and target.consumer is not None
        return [target.consumer.owner] if is_blocked else self._dealing.all_stages()  # type: ignore[union-attr]
