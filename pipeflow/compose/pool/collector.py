"""Collects a pool's results, and puts them back in the order of their inputs.

For order, each record goes to its process under a `Job`, which is a claim of the pool's own. A
result shows by its claim whose it is, even from a process that delays records, and the job is done
when no more can come. Jobs go no further than the collector. A record with no receipts need not
carry its job through a process that delays nothing: all that comes out meanwhile is its own.

No legal flow can stall here. When the buffer is full a result waits on its link, but never one from
the process that has the oldest job, which could not go on otherwise.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from ...core.lifecycle import Life
from ...core.link import EMPTY, UNCONNECTED, Link
from ...core.receipts import Claim, Receipt
from ...core.stage import Group, Stage
from ...core.waiting import Bell, Waiter
from ...graph.declaration import INPUT
from .bypass import Bypass, bypasses_of

_RUNNING: Final = Life.RUNNING


class Job(Claim):
    __slots__ = ("bypass", "collector", "done", "is_bare", "kept", "number", "process", "results")

    def __init__(self, collector: "Collector", process: Any, claim: Claim | None) -> None:
        self._count = 1
        self.error = None
        self.reached_end = self.done = False
        self.kept = False  # its process has consumed it, and still holds it
        self.is_bare = False  # its record does not carry it
        self.collector, self.process = collector, process
        self.number = collector.issued = collector.issued + 1
        self.results: deque[tuple[Any, Claim | None]] | None = None
        self.bypass: Bypass | None = None
        if claim is None:
            self._parents, self.context = (), None
        else:
            claim._count += 1
            self._parents, self.context = (claim,), claim.context
            if collector.bypasses and (bypass := collector.bypasses.get(id(claim.context))):
                self.bypass, self.done = bypass, True  # as far as the pool's own order goes
                bypass.add(collector, self)
                return
        collector.jobs.append(self)

    def _finish(self) -> None:
        self._settle()
        for parent in self._parents:
            parent.let_go()

    def _settle(self) -> None:
        # Not as soon as it fails: later results would pass before the failure had ended the run.
        if self.bypass is not None:
            self.bypass.release()
        elif not self._count:
            self.done = True
            collector = self.collector
            collector.kept -= self.kept
            jobs = collector.jobs
            if jobs[0] is self:
                collector.advance()
            elif len(jobs) > collector.window and jobs[-1] is self and not self.results:
                jobs.pop()  # so that any number can be filtered out while a batch fills


class Outbox(Waiter):
    """As the reader of a process's results, it is woken for each."""

    __slots__ = ("collector", "inbox", "latest", "link", "process", "queued", "written_for")
    inbox: Link
    process: Any

    def __init__(self, collector: "Collector", link: Link) -> None:
        super().__init__(collector.dispatcher)
        self.collector, self.link = collector, link
        self.parked, self.queued = True, False
        self.latest: tuple[Claim | None, Job | None, Claim | None] = None, None, None
        self.written_for = -1  # the count of `inbox` at its latest result, for a bypass
        link.reader = self

    def wake(self) -> None:
        if not self.queued:
            self.queued = True
            self.collector.ready.append(self)
            self.collector.pass_on(False)

    def run_now(self) -> None:
        collector, link = self.collector, self.link
        target = collector.target
        if collector.is_ordered:
            job = collector.jobs[0] if collector.jobs else None
            is_own = job and (
                job is link.claim
                or (job.is_bare and job.process is self.process and not link.claim)
            )
            is_next = job and is_own and not (job.results or job._parents)
        else:
            is_next = link.claim is None
        # `pass_on` for a result that has no receipts and need not wait, written flat.
        if (
            is_next
            and target.record is EMPTY
            and not (collector.ready or collector.is_careful or self.queued or target.severed)
            and collector.stage.life is _RUNNING
        ):
            if target.taker is not None:
                target.taker(link.record)
                target.consumed += 1
                if link.claim is None:  # its writer is in `output`, and so needs no waking
                    link.record = EMPTY
                    link.consumed += 1
                else:
                    link.consume()
            else:
                target.record = link.record
                link.consume()
                target.announce_now()
        elif not self.queued:
            self.queued = True
            self.collector.ready.append(self)
            self.collector.pass_on(True)


class Collector(Waiter):
    """As the writer of the pool's output, it is woken when a result has been consumed."""

    def __init__(self, stage: Stage, window: int | None) -> None:
        """Without a `window`, results are not ordered."""
        super().__init__(stage.dispatcher)
        self.stage = stage
        self.parked = True
        self.is_ordered, self.window = window is not None, window or 0
        self.jobs: deque[Job] = deque()
        self.issued = self.kept = 0
        self.bypasses = bypasses_of(stage.pipeline.run)
        self.held = 0  # results that a bypass holds back
        self.is_full = False  # and the dealer waits for `on_room`
        self.on_room: Callable[[], None]
        self.ready: deque[Outbox] = deque()
        self.refused: dict[Outbox, None] = {}  # whose results there was no room to buffer
        self._buffered = 0
        self.target = stage.outputs[0]
        self._written_before = self.target.consumed
        self._inherited = stage.get_hand().inherited
        self._spare_streams: list[int] = []
        self._passing = self._ending = False
        self.is_careful = self._inherited is not None  # or it is in the midst of `pass_on`
        self._ended = Bell(self._wakers)
        self._dealing: Group
        stage.get_hand().kept = self._buffered_claims

    @property
    def written(self) -> int:
        return self.target.consumed - self._written_before

    @property
    def is_waiting_for_consumer(self) -> bool:
        """Whether a result is due, behind the one that the consumer has."""
        is_due = self.ready or (self._buffered and self.jobs[0].results)
        return bool(is_due) and self.target.record is not EMPTY

    async def run(self, dealing: Group) -> None:
        """Wait until the dealer and its processes have ended, and every result has gone."""
        self._dealing, dealing.ended = dealing, self._ended
        target = self.target
        try:
            if target is not UNCONNECTED:
                target.writer = self
            while dealing.running:
                await self.stage.io.wait(self._ended)
            self._ending = True
            while self.ready or self.refused or self._buffered or self.held:
                await self.stage.io.wait(self._ended)
        finally:
            target.writer = None

    def spare_stream(self) -> int:
        return self._spare_streams.pop() if self._spare_streams else len(self.stage.inputs)

    def watch(self, stream: int) -> Outbox:
        return Outbox(self, self.stage.inputs[stream])

    def wake(self) -> None:
        if self.ready or self._buffered:
            self.pass_on(False)

    def advance(self) -> None:
        """The oldest job may be done with."""
        jobs = self.jobs
        while jobs and jobs[0].done and not jobs[0].results:
            jobs.popleft()
        if self.refused:
            self._look_again()
        if self._buffered or self.ready:
            self.pass_on(False)
        if self.is_full:
            self.is_full = False
            self.on_room()

    def _look_again(self) -> None:
        refused, room = self.refused, self.window - self._buffered
        chosen = dict.fromkeys(outbox for outbox, _ in zip(refused, range(room), strict=False))
        if self.jobs and self.jobs[0].process.outbox in refused:
            chosen[self.jobs[0].process.outbox] = None
        for outbox in chosen if self.jobs else list(refused):
            del refused[outbox]
            self.ready.append(outbox)

    def pass_on(self, now: bool) -> None:
        """Write every result that can be. With `now`, the first one's consumer may run at once."""
        if self._passing:
            return
        self._passing = self.is_careful = True
        target, jobs, ready = self.target, self.jobs, self.ready
        try:
            while target.record is EMPTY and not target.severed and self.stage.life is _RUNNING:
                link = None
                if self._buffered and (results := jobs[0].results):
                    record, claim = results.popleft()
                    self._buffered -= 1
                elif not ready:
                    break
                else:
                    outbox = ready.popleft()
                    link = outbox.link
                    record, claim = link.record, link.claim
                    if record is EMPTY:
                        outbox.queued = False
                        if link.ended and link.reader is outbox:
                            link.reader = None
                            self.stage.streams.sever(INPUT, link.stream)
                            self._spare_streams.append(link.stream)
                        continue
                    job: Job | None = None
                    if self.is_ordered:
                        job = outbox.process.job if outbox.process.busy else None
                        if type(claim) is Job and claim.collector is self:
                            job, claim = claim, claim._parents[0] if claim._parents else None
                        elif job is None or not job.is_bare:
                            job, claim = self._unwrap(outbox, claim)
                        if job is not None and job.bypass is None and job is not jobs[0]:
                            self._buffer(outbox, job, claim)
                            continue
                    if self.bypasses and claim is not None:
                        bypass = self.bypasses.get(id(claim.context))
                        if bypass is not None and bypass.holds_back(outbox, job):
                            continue
                    outbox.queued = False
                    if claim is not None:
                        claim._count += 1
                if self._inherited is not None:
                    claim = self._with_inherited(claim)
                is_taken = claim is None and target.taker is not None
                if is_taken:
                    target.taker(record)  # type: ignore[misc]
                    target.consumed += 1
                else:
                    target.record, target.claim = record, claim
                if link is not None:
                    link.consume()
                elif self.refused or not jobs[0].results:
                    self.advance()
                if not is_taken:
                    (target.announce_now if now else target.announce)()
                    now = False
        finally:
            self._passing, self.is_careful = False, self._inherited is not None
        if self._ending:
            self._ended.ring()

    def _buffer(self, outbox: Outbox, job: Job, claim: Claim | None) -> None:
        if self._buffered >= self.window and self.jobs[0].process.outbox is not outbox:
            self.refused[outbox] = None
            self.on_room()  # Its process stays busy, so a pool that has shrunk must use another.
            return
        if job.results is None:
            job.results = deque()
        job.results.append((outbox.link.record, claim and claim.retain()))
        self._buffered += 1
        outbox.queued = False
        outbox.link.consume()

    def _unwrap(self, outbox: Outbox, claim: Claim | None) -> tuple[Job | None, Claim | None]:
        """The oldest job in a claim, and the claim without this pool's jobs."""
        first, rest = None, None
        if claim is outbox.latest[0]:  # all that comes of one batch has the same
            _, first, rest = outbox.latest
        elif claim is not None:
            others: list[Claim] = []
            for part in claim.ancestry(lambda part: type(part) is Job):
                if type(part) is Job and part.collector is self:
                    others += part._parents
                    first = part if first is None or part.number < first.number else first
                elif isinstance(part, Job | Receipt):
                    others.append(part)
            if first is None:
                rest = claim
            elif others or claim.context is not None:
                rest = Claim(tuple(others), claim.context)
                claim._parents += (rest,)  # so that it lasts as long as `claim` does
            outbox.latest = claim, first, rest
        # One that is nobody's, such as a total at end of file, goes last.
        return first or (self.jobs[-1] if self.jobs else None), rest

    def _with_inherited(self, claim: Claim | None) -> Claim:
        both = Claim(tuple(filter(None, [claim, self._inherited])))
        if claim is not None:
            claim.let_go()
        return both

    def _buffered_claims(self) -> Iterator[Claim]:
        return (claim for job in self.jobs for _, claim in job.results or () if claim)

    def _wakers(self) -> Iterable[Stage]:
        if self.held:  # by a reader, which is outside the flow
            return ()
        target = self.target
        is_blocked = target.record is not EMPTY and target.consumer is not None
        return [target.consumer.owner] if is_blocked else self._dealing.all_stages()  # type: ignore[union-attr]
