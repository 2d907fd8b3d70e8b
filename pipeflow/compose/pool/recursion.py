"""The pool of `recurse`, whose processes feed records back to it.

    --> elastic --> deal --> (flow --> children) --> pool -->
           ^                             |
           +-----------------------------+

The `elastic` is a queue within `deal`, which alone can tell that the loop is empty: no record is
queued, and no process is busy. Only then does it pass an end of file in.

A process that delays records may be free and still hold some. So there each record carries a
`_Ticket`, a claim that finishes when all that came of the record has left the process. The ticket
is taken off at the process's end, or a batch further on could keep the loop open.

A record's *root* is the claim of the input record from which it is descended.
"""

from collections import deque
from collections.abc import AsyncIterable, Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Final
from weakref import finalize

from ...core.io import IO
from ...core.lifecycle import Life
from ...core.link import EMPTY, Link
from ...core.receipts import MIXED, Claim, Hold
from ...core.stage import Group, Stage
from ...declare import builtin
from ...errors import StageError, Unfinished
from ...graph.steps import Map, is_pending
from ..keys import check_key
from .collector import Collector
from .dealer import Dealer, PoolSettings, Process

BREADTH: Final = 10_000  # past so many waiting, the newest goes first, to keep the queue short
MAX_SEARCHES: Final = 1_000  # callers whose records take turns; the next one waits

_RUNNING: Final = Life.RUNNING


@dataclass(frozen=True)
class Loop:
    """What `recurse` was given. It makes the pool's dealer."""

    key: Callable[[Any], Hashable] | None
    max_keys: int
    max_waiting: int

    def __call__(self, settings: PoolSettings, collector: Collector) -> Dealer:
        return _LoopDealer(settings, collector, self)


class _Search:
    """The queue and the keys of one caller, or of all the records that have none."""

    __slots__ = ("has_caller", "seen", "waiting")

    def __init__(self, *, has_caller: bool) -> None:
        self.has_caller = has_caller
        self.waiting: deque[tuple[Any, Claim | None]] = deque()
        self.seen: dict[Hashable, Claim | None] = {}  # the root for whose sake each key went in


class _Ticket(Claim):
    __slots__ = ("dealer", "root", "search")

    def __init__(self, dealer: "_LoopDealer", search: _Search, root: Claim | None) -> None:
        """It takes over one count on `root`."""
        self._count, self.error, self.reached_end = 1, None, False
        self._parents, self.context = ((), None) if root is None else ((root,), root.context)
        self.dealer, self.search, self.root = dealer, search, root
        dealer.tickets += 1

    def _settle(self) -> None:
        if not self._count:
            self.dealer.tickets -= 1
            if not self.dealer.tickets:
                self.dealer.deal(False)


class _LoopProcess(Process):
    __slots__ = ("root", "search")
    dealer: "_LoopDealer"
    root: Claim | None  # of the record that it was last dealt
    search: _Search

    def wake(self) -> None:
        dealer = self.dealer
        if self.inbox.severed:
            dealer.close()
        # With others free, or input waiting, there is a choice to be made.
        elif dealer.free or dealer.inputs[0].record is not EMPTY or not dealer.give_next(self):
            self.busy, self.root, self.search = False, None, dealer.common
            dealer.free.append(self)
            dealer.deal(False)


class _LoopDealer(Dealer):
    process_type = _LoopProcess

    def __init__(self, settings: PoolSettings, collector: Collector, loop: Loop) -> None:
        super().__init__(settings, collector)
        self.loop = loop
        self.has_tickets, self.tickets = settings.flow.delays, 0
        self.common = _Search(has_caller=False)
        self.turns: deque[_Search] = deque()  # those that have records waiting
        self.by_pipeline: dict[Group, _LoopProcess] = {}
        self._of_callers: dict[int, _Search] = {}  # by the id of their context, while it lasts

    def deal(self, now: bool) -> None:
        stage, turns, free = self._stage, self.turns, self.free
        if self._dealing or stage is None:
            return
        self._dealing = True
        try:
            while stage.life is _RUNNING and not self._closed:
                source = self.inputs[0]
                if source.record is not EMPTY and self._admit(source):
                    continue
                if not turns:
                    if source.ended and len(free) == len(self.processes) and not self.tickets:
                        while free:
                            self._release(free.pop())
                    return
                if not free and len(self.processes) >= self.room:
                    return
                process: Any = self._take_free() if free else self._start()
                if not self.give_next(process):
                    free.append(process)
        finally:
            self._dealing = False

    def give_next(self, process: _LoopProcess) -> bool:
        """Deal it a queued record, if there is one."""
        turns, stage = self.turns, self._stage
        while turns and stage is not None and stage.life is _RUNNING:
            search = turns[0]
            waiting = search.waiting
            record, root = waiting.pop() if len(waiting) > BREADTH else waiting.popleft()
            if not waiting:
                turns.popleft()
            elif len(turns) > 1:
                turns.rotate(-1)
            if root is not None and root.error is not None and search.has_caller:
                root.let_go()  # its caller has been told
                continue
            process.busy, process.search, process.root = True, search, root
            inbox = process.inbox
            inbox.record = record
            inbox.claim = _Ticket(self, search, root) if self.has_tickets else root
            if inbox.reader is not None or inbox.watched:
                inbox.announce()
            return True
        return False

    def _admit(self, source: Link) -> bool:
        """Queue a record from the input, unless others of its search are still waiting."""
        claim, search = source.claim, self.common
        if claim is not None and claim.context is MIXED:
            claim.context = self._context.copy()
        context = None if claim is None else claim.context
        if context is not None:
            if id(context) not in self._of_callers:
                self._of_callers[id(context)] = _Search(has_caller=True)
                finalize(context, self._of_callers.pop, id(context))
            search = self._of_callers[id(context)]
        if search.waiting or len(self.turns) >= MAX_SEARCHES:
            return False
        try:
            # A copy, as we may be within the step of a stage that has entered the context.
            (self._context if context is None else context).copy().run(
                self.queue, search, claim, (source.record,)
            )
        except Exception as error:
            self._refuse(source, StageError("recurse", error))
        else:
            source.consume()
        return True

    def queue(self, search: _Search, root: Claim | None, records: Iterable[Any]) -> None:
        loop, waiting, seen = self.loop, search.waiting, search.seen
        key_of = loop.key
        for record in records:
            if key_of is not None:
                if (key := key_of(record)) in seen:
                    # A root that has failed gives up its keys, or its retry would do nothing.
                    if (owner := seen[key]) is None or owner.error is None or owner is root:
                        continue
                elif len(seen) >= loop.max_keys:
                    raise _past_limit(f"{loop.max_keys:,} keys", "max_keys")
                elif type(key) is not str:
                    check_key(key, record)
                seen[key] = None if search.has_caller else root
            if not waiting:
                self.turns.append(search)
            elif len(waiting) >= loop.max_waiting:
                raise _past_limit(f"{loop.max_waiting:,} records waiting", "max_waiting")
            waiting.append((record, root and root.retain()))

    def feed_back(self, process: _LoopProcess, stage: Stage, children: Iterable[Any]) -> None:
        search, root = process.search, process.root
        is_astray = process.inbox.ended
        if self.has_tickets:
            ticket, root = self.origin(stage)
            search, is_astray = (search, True) if ticket is None else (ticket.search, False)
        if self._closed:
            if root is not None:
                root.fail(Unfinished("the pool had ended"))
            return
        if is_astray and list(children):
            raise RuntimeError(
                "this result came of no record in the loop, so its children cannot be fed back; "
                "a stage that keeps a record while it reads on must call io.hold"
            )
        try:
            self.queue(search, root, children)
        finally:
            if self.turns and (self.free or len(self.processes) < self.room):
                self.deal(False)

    def origin(self, stage: Stage) -> tuple[_Ticket | None, Claim | None]:
        """A ticket of the result that `stage` has in hand, and one claim for all its roots."""

        def is_ours(part: Claim) -> bool:
            return type(part) is _Ticket and part.dealer is self

        claim = stage.get_hand().primary
        if claim is None:
            return None, None
        tickets: list[Any] = [part for part in claim.ancestry(is_ours) if is_ours(part)]
        roots = tuple(dict.fromkeys(ticket.root for ticket in tickets if ticket.root is not None))
        if len(roots) > 1:
            roots = (Claim(roots, claim.context),)
            claim._parents += roots  # so that it lasts as long as `claim` does
        return next(iter(tickets), None), next(iter(roots), None)

    def _start(self) -> Process:
        process: Any = super()._start()
        process.root, process.search = None, self.common
        self.by_pipeline[process.pipeline] = process
        return process  # type: ignore[no-any-return]

    def close(self) -> None:
        fails_queued = not self._closed and self._stage is not None and self._stage.life is _RUNNING
        super().close()
        if fails_queued:
            self.turns.clear()

    def _backlog_claims(self) -> Iterator[Claim]:
        return (root for search in self.turns for _, root in search.waiting if root)

    def _wakers(self) -> Iterator[Stage]:
        yield from super()._wakers()
        for process in self.processes if self.tickets else ():
            yield from process.pipeline.all_stages()


def _past_limit(amount: str, option: str) -> OverflowError:
    return OverflowError(f"recurse has more than {amount}: raise {option}, if it is to go on")


def _process_of(io: IO[Any, Any]) -> _LoopProcess:
    dealers = [dealer for dealer in io.subpipeline.run.pools if type(dealer) is _LoopDealer]
    found = (each.by_pipeline.get(outer) for outer in io.subpipeline.lineage() for each in dealers)
    return next(filter(None, found))


@builtin("children", stateless=True, discards_output=True, in_specs=False)
def children_of(children: Callable[[Any], Any]) -> Map[Any, Any]:
    """Pass each result on, and feed its children back."""

    def opened(io: IO[Any, Any]) -> nullcontext[Any]:
        process, stage = _process_of(io), io._stage
        dealer = process.dealer

        def pass_on(result: Any) -> Any:
            found = children(result)
            if type(found) is not list:
                if isinstance(found, AsyncIterable) or is_pending(found, result):
                    return when_found(result, found)
                _check_iterable(found)
            dealer.feed_back(process, stage, found)
            return result

        async def when_found(result: Any, found: Any) -> Any:
            if not isinstance(found, AsyncIterable):
                found = await found
            if isinstance(found, AsyncIterable):
                found = await _listed(found, dealer.loop.max_waiting)
            _check_iterable(found)
            dealer.feed_back(process, stage, found)
            return result

        return nullcontext(pass_on)

    return Map(lambda result: result, awaits=True, open=opened)


def _check_iterable(children: object) -> None:
    if isinstance(children, str | bytes) or not isinstance(children, Iterable):
        kind = type(children).__name__
        raise TypeError(f"children must give a list of records, or another iterable: not a {kind}")


async def _listed(children: AsyncIterable[Any], most: int) -> list[Any]:
    """All of them first, so that none is written before its parent."""
    listed, iterator = [], aiter(children)
    try:
        async for child in iterator:
            listed.append(child)
            if len(listed) > most:
                raise _past_limit(f"{most:,} records waiting", "max_waiting")
    finally:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()
    return listed


@builtin("leave", stateless=True, discards_output=True, hidden=True, in_specs=False)
async def without_tickets(io: IO[Any, Any]) -> None:
    dealer = _process_of(io).dealer
    async for result in io:
        ticket, root = dealer.origin(io._stage)
        await io.output(result, holds=None if ticket is None else Hold(None, root))


CHILDREN: Final = vars(children_of)["declaration"]
