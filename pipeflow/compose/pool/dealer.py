"""The `deal` stage of a pool: it keeps the processes, and gives each record to one that is free.

A process is busy from the moment that it is dealt a record until it has consumed it, however many
results came out. Every callback here leaves the state whole before it wakes anyone, and a call from
within `deal` only leaves its loop to look again.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from ...backend.loop import Alarm
from ...core.lifecycle import Life
from ...core.link import EMPTY, Link
from ...core.receipts import MIXED, Claim
from ...core.stage import Group, Stage
from ...core.waiting import Bell, Waiter
from ...errors import StageError, Unfinished
from ...flow import Flow, pipe
from ...graph.declaration import INPUT, OUTPUT
from ..keys import check_key
from ..supervision import CONNECTOR, OnError, supervised
from .collector import Collector, Job, Outbox

IDLE_SECONDS: Final = 5.0  # before a process beyond the first `processes` is retired
_RUNNING: Final = Life.RUNNING
_NO_KEY: Final = object()
_PLAIN_KEYS: Final = frozenset([int, str, bytes, tuple])


@dataclass(frozen=True)
class PoolSettings:
    flow: Flow[Any, Any]
    processes: int
    limit: int
    ordered: bool
    window: int
    key: Callable[[Any], Hashable] | None
    on_error: OnError | None  # if errors are isolated
    is_auto: bool = False
    patience: float | None = None
    restarts: bool = True  # a process that ends before its input does
    may_need_input: bool = True  # a process, in order to finish a record that it has consumed
    make_dealer: "Callable[[PoolSettings, Collector], Dealer] | None" = None

    @cached_property
    def is_stateless(self) -> bool:
        return all(node.call.declaration.stateless for node in self.flow.graph.nodes)

    @cached_property
    def fed(self) -> Flow[Any, Any]:
        return CONNECTOR | pipe(self.flow)

    @cached_property
    def last(self) -> Flow[Any, Any]:
        """A process's whole pipeline, in a pool whose results nobody takes."""
        return CONNECTOR | supervised(self.flow, self.on_error, again=self.restarts)

    @cached_property
    def writing(self) -> Flow[Any, Any]:
        return self.last | CONNECTOR


class Process(Waiter):
    """As the writer of its `inbox`, it is woken when its record has been consumed."""

    __slots__ = (
        "backlog",
        "busy",
        "dealer",
        "inbox",
        "is_watched",
        "job",
        "key",
        "outbox",
        "pipeline",
        "seen",
        "stream",
    )

    pipeline: Group

    def __init__(self, dealer: "Dealer", stream: int, inbox: Link, outbox: Outbox | None) -> None:
        super().__init__(dealer.dispatcher)
        self.dealer, self.stream, self.inbox, self.outbox = dealer, stream, inbox, outbox
        self.parked, self.busy, self.is_watched = True, False, False
        self.job: Job | None = None
        self.key: Hashable = _NO_KEY
        self.backlog: deque[tuple[Any, Claim | None]] = deque()  # later records of its key
        self.seen = -1  # how many it had consumed when the dealer last looked for idle ones
        inbox.writer = self
        if outbox is not None:
            outbox.inbox, outbox.process = inbox, self

    def note_finish(self) -> None:
        """It has consumed a record while `is_watched`."""

    def take(self, source: Link) -> None:
        """Move the record at the pool's input to this process's."""
        dealer, inbox, claim = self.dealer, self.inbox, source.claim
        self.busy, inbox.record = True, source.record
        if not dealer.is_ordered:
            if claim is not None:
                claim._count += 1
                inbox.claim = claim
        elif claim is not None or not dealer.is_prompt:
            inbox.claim = self.job = Job(dealer.collector, self, claim)
        elif self.job is not None:
            dealer.jobs.append(self.job)
        else:
            self.job = Job(dealer.collector, self, None)
            self.job.is_bare = True
        source.consume()

    def wake(self) -> None:
        dealer, inbox, job = self.dealer, self.inbox, self.job
        if self.is_watched and not inbox.severed:
            self.note_finish()
        if job is not None and self.busy:
            if not job.is_bare:
                self.job = None
                if not job.done:
                    job.kept = True
                    job.collector.kept += 1
            elif job is dealer.jobs[0] and not job.results:
                dealer.jobs.popleft()  # and `take` can use it again
                head = dealer.jobs[0] if dealer.jobs else job
                if head.done or head.results or job.collector.refused:
                    job.collector.advance()
            else:
                self.job = None
                job.let_go()
        source = dealer.inputs[0]
        # `deal` for its commonest case: a record waits, and there is room for it.
        if (
            source.record is not EMPTY
            and dealer.is_plain
            and not (dealer.notes_full or inbox.severed or (dealer.free and not dealer.is_prompt))
            and len(dealer.processes) - len(dealer.free) <= dealer.room
            and len(dealer.jobs) < dealer.window
            and dealer.collector.stage.life is _RUNNING
        ):
            self.take(source)
            if inbox.reader is not None or inbox.watched:
                inbox.announce()
            return
        if inbox.severed:
            dealer.close()
            return
        if self.backlog:
            dealer.backlogged -= 1
            inbox.record, inbox.claim = self.backlog.popleft()
            if dealer.is_ordered:
                self.job = inbox.claim  # type: ignore[assignment]
            inbox.announce()
        else:
            if self.key is not _NO_KEY:
                del dealer.by_key[self.key]
                self.key = _NO_KEY
            self.busy = False
            dealer.free.append(self)
        if source.record is not EMPTY or source.ended:
            dealer.deal(False)


class Dealer(Waiter):
    """As the reader of the pool's input, it is woken for each record."""

    process_type = Process

    def __init__(self, settings: PoolSettings, collector: Collector) -> None:
        super().__init__(collector.dispatcher)
        self.settings = settings
        self.parked = True
        self.is_ordered = collector.is_ordered
        self.free: deque[Process] = deque()
        self.by_key: dict[Hashable, Process] = {}
        self.backlogged = 0
        self.room = settings.limit  # how many processes may be busy
        self.notes_full = False
        self.is_plain = settings.key is None and settings.make_dealer is None
        self.jobs = collector.jobs
        self.is_prompt = not settings.flow.delays
        self.inputs: list[Link] = []
        self.collector = collector
        self._stage: Stage | None = None
        self.processes: dict[Process, None] = {}
        self._spare_streams: list[int] = []
        self._key, self.window = settings.key, settings.window
        # The latest to be free is taken first, so that others can retire and its code stays warm.
        # But one that delays records may be free and still at work, and then they take turns.
        takes_turns = settings.limit == settings.processes and settings.flow.delays
        self._take_free = self.free.popleft if takes_turns else self.free.pop
        self._dealing = self._closed = False
        self._ended = Bell(self._wakers)
        self._retiring = Alarm(self.dispatcher.loop, self._retire_idle)
        self._context = copy_context()
        collector.on_room = self.wake

    @property
    def size(self) -> int:
        """How many processes it has, counting those that it has not yet had to start."""
        return max(len(self.processes), self.settings.processes)

    @property
    def idle(self) -> int:
        return self.size - len(self.processes) + len(self.free)

    @property
    def taken(self) -> int:
        return 0 if self._stage is None else self._stage.counts()[0]

    async def run(self, stage: Stage) -> None:
        self._stage, self.inputs = stage, stage.inputs
        stage.get_hand().kept = self._backlog_claims
        try:
            if not self._closed:
                # Nobody can tell when a process of stateless stages was started.
                for _ in range(1 if self.settings.is_stateless else self.settings.processes):
                    self.free.append(self._start())
                stage.streams.listen(self)
                self.deal(False)
            while self.processes:
                await stage.io.wait(self._ended)
        finally:
            self._retiring.cancel()

    def wake(self) -> None:
        self.deal(False)

    def run_now(self) -> None:
        if self.free or self.notes_full or len(self.processes) < self.room:
            self.deal(True)

    def deal(self, now: bool) -> None:
        """Deal every record that can be. With `now`, the first one's process may run at once."""
        stage = self._stage
        if self._dealing or stage is None:
            return
        self._dealing = True
        collector, free = self.collector, self.free
        jobs = collector.jobs
        try:
            while stage.life is _RUNNING and not self._closed:
                source = self.inputs[0]
                record, claim = source.record, source.claim
                if record is EMPTY:
                    while source.ended and free:
                        self._release(free.pop())
                    return
                process = None
                if self.is_ordered:
                    if len(jobs) - collector.kept >= self.window:
                        # The window is full. Yet the oldest record may be in a batch that only
                        # more input will fill, and then its process must have some.
                        collector.is_full = True
                        if not self.settings.may_need_input:
                            return
                        process = jobs[0].process
                        if process.busy or jobs[0].done or process not in self.processes:
                            return
                elif self.backlogged >= self.window:
                    return
                # A process that holds the oldest record in a batch must never be denied more.
                if len(self.processes) - len(free) >= self.room and not (
                    free and (process is not None or collector.refused)
                ):
                    if self.notes_full:
                        self._note_full()
                    return
                key: Hashable = _NO_KEY
                if self._key is not None:
                    try:
                        context = self._context if claim is None else self._context_of(claim)
                        key = context.run(self._key, record)
                        owner = self.by_key.get(key)
                        if owner is None and type(key) not in _PLAIN_KEYS:
                            check_key(key, record)
                    except Exception as error:
                        self._refuse(source, StageError("pool key", error))
                        continue
                    if owner is not None:
                        owner.backlog.append((record, self._carry(claim, owner)))
                        self.backlogged += 1
                        source.consume()
                        continue
                if process is not None:
                    free.remove(process)
                else:
                    process = self._take_free() if free else self._start()
                inbox = process.inbox
                if inbox.taker is not None and claim is None and not self.is_ordered:
                    free.append(process)
                    inbox.taker(record)
                    inbox.consumed += 1
                    source.consume()
                    continue
                if key is not _NO_KEY:
                    self.by_key[key], process.key = process, key
                process.take(source)
                if now:
                    now = False
                    inbox.announce_now()
                elif inbox.reader is not None or inbox.watched:
                    inbox.announce()
        finally:
            self._dealing = False

    def _note_full(self) -> None:
        """A record must wait for a process. This is called only while `notes_full`."""

    def _context_of(self, claim: Claim) -> Context:
        """For the key. A copy, as we may be within a function that runs in the original."""
        context = claim.context
        return self._context if context is None or context is MIXED else context.copy()

    def _carry(self, claim: Claim | None, process: Process) -> Claim | None:
        if not self.is_ordered:
            return claim and claim.retain()
        return Job(self.collector, process, claim)

    def withdraw(self, claim: Claim) -> bool:
        """Drop the record with this claim, if it still waits for its key's turn."""
        for process in self.by_key.values():
            for place, (_, carried) in enumerate(process.backlog):
                if carried is not None and carried.context is claim.context:
                    del process.backlog[place]
                    self.backlogged -= 1
                    carried.let_go()
                    self.deal(False)
                    return True
        return False

    def _refuse(self, source: Link, error: StageError) -> None:
        assert self._stage is not None
        if self.settings.on_error is None:
            self._stage.pipeline.fail(error)
            return
        if source.claim is not None:
            source.claim.fail(error)
        source.consume()
        self.settings.on_error(error)

    # Starting and ending processes

    def _start(self) -> Process:
        stage, settings, collector = self._stage, self.settings, self.collector
        assert stage is not None
        stream = self._spare_streams.pop() if self._spare_streams else len(self.processes)
        results = None if collector.stage.at_end else collector.spare_stream()
        ends = {INPUT: (stage, OUTPUT, stream), OUTPUT: (collector.stage, INPUT, results)}
        flow = settings.last if results is None else settings.writing
        # In the pool's own context: we may be within the step of any stage.
        pipeline = self._context.run(stage.pipeline.add, stage, flow, ends=ends)
        outbox = None if results is None else collector.watch(results)
        process = self.process_type(self, stream, stage.outputs[stream], outbox)
        process.pipeline = pipeline
        self.processes[process] = None
        if len(self.processes) > settings.processes:
            self._retiring.ring_by(self.dispatcher.loop.time() + IDLE_SECONDS)
        return process

    def _release(self, process: Process) -> None:
        """Give a process its end of file."""
        assert self._stage is not None
        if not process.busy:  # else it has a job to finish
            process.inbox.writer = None
        del self.processes[process]
        self._spare_streams.append(process.stream)
        self._stage.streams.sever(OUTPUT, process.stream)
        if not self.processes:
            self._ended.ring()

    def _retire_idle(self) -> None:
        """Not a timeout of the stage's: one that has a timeout is live, and would hide a stall."""
        idle = [process for process in self.free if process.seen == process.inbox.consumed]
        retiring = set(idle[: max(0, len(self.processes) - self.settings.processes)])
        staying = [process for process in self.free if process not in retiring]
        self.free.clear()
        self.free.extend(staying)
        for process in staying:
            process.seen = process.inbox.consumed
        for process in retiring:
            self._release(process)
        if len(self.processes) > self.settings.processes:
            self._retiring.ring_by(self.dispatcher.loop.time() + IDLE_SECONDS / 2)

    def close(self) -> None:
        """Take no more records: the results are not wanted, or a process will take none."""
        stage, was_closed, self._closed = self._stage, self._closed, True
        if was_closed or stage is None or stage.life is not _RUNNING:
            return
        claims = list(self._backlog_claims())
        self.free.clear()
        for process in list(self.processes):
            process.backlog.clear()
            self._release(process)
        for claim in claims:
            claim.fail(Unfinished("the pool had ended"))
            claim.let_go()
        stage.streams.sever(INPUT, 0)

    def _backlog_claims(self) -> Iterator[Claim]:
        return (claim for process in self.processes for _, claim in process.backlog if claim)

    def _wakers(self) -> Iterator[Stage]:
        ends = [process.inbox.consumer for process in self.processes if process.busy]
        if self.inputs[0].record is EMPTY:
            ends.append(self.inputs[0].producer)
        elif self.is_ordered:
            yield self.collector.stage
        yield from (end.owner for end in ends if end is not None)
