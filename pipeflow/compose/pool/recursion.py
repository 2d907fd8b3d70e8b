"""The pool of `recurse`, whose processes feed records back to it.

    --> elastic --> deal --> (flow --> children) --> pool -->
           ^                             |
           +-----------------------------+

The `elastic` is a queue within `deal`, which alone can tell that the loop is empty: no record is
queued, and no process is busy. Only then does it pass an end of file in.

A process that delays records may be free and still hold some. So there each record carries a
`_Ticket`, a marker that is gone when all that came of the record has left the process. The ticket
is taken off at the process's end, or a batch further on could keep the loop open.

A record's *root* is the claim of the input record from which it is descended.
"""

from collections import deque
from collections.abc import AsyncIterable, Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from sys import exception
from typing import Any, Final
from weakref import finalize

from ...core.io import IO
from ...core.lifecycle import Life
from ...core.link import EMPTY, Link
from ...core.receipts import MIXED, Claim, Marker, unmarked
from ...core.shares import Hold
from ...core.stage import Stage
from ...core.tallies import Tally
from ...declare import builtin, declaration_of
from ...errors import Unfinished
from ...graph.steps import Map, is_pending
from ..keys import check_key
from .collector import Collector
from .dealer import Dealer, Process
from .settings import PoolSettings
from .turns import NO_KEY

BREADTH: Final = 10_000  # past so many waiting, the newest goes first, to keep the queue short
MAX_SEARCHES: Final = 1_000  # callers whose records take turns; the next one waits

_RUNNING: Final = Life.RUNNING


@dataclass(frozen=True)
class Recursion:
    """What `recurse` was given. It makes the pool's dealer."""

    unique: Callable[[Any], Hashable] | None
    max_keys: int
    max_waiting: int

    def __call__(self, settings: PoolSettings, collector: Collector) -> Dealer:
        return _LoopDealer(settings, collector, self)


class _Search:
    """The queue and the keys of one caller, or of all the records that have none."""

    __slots__ = ("has_begun", "has_caller", "seen", "waiting")

    def __init__(self, *, has_caller: bool) -> None:
        self.has_caller = has_caller
        self.has_begun = not has_caller  # a process has had one of its records
        self.waiting: deque[tuple[Any, Claim | None, Hashable]] = deque()  # with their keys
        self.seen: dict[Hashable, Claim | None] = {}  # the root for whose sake each key went in


class _Ticket(Marker):
    __slots__ = ("key", "process", "search")
    owner: "_LoopDealer"

    def __init__(self, process: "_LoopProcess") -> None:
        Marker.__init__(self, process.dealer, process.root)
        self.process, self.search, self.key = process, process.search, process.key
        self.owner.tickets += 1

    def on_gone(self) -> None:
        if self.owner.lasting is not None:
            self.owner.lasting.leave(self.key, self.process)
        self.owner.tickets -= 1
        if not self.owner.tickets:
            self.owner.deal()


class _LoopProcess(Process):
    __slots__ = ("root", "search")
    dealer: "_LoopDealer"
    root: Claim | None  # of the record that it was last dealt
    search: _Search

    def give(self, record: Any, claim: Claim | None, search: Any) -> bool:
        self.busy, self.search, self.root = True, search, claim
        search.has_begun = True
        self.dealer.tally.looped += 1
        if self.dealer.has_tickets:
            claim = _Ticket(self)
        return (
            self.inbox.put(record, None) if claim is None else self.inbox.hand_over(record, claim)
        )


class _LoopDealer(Dealer):
    process_type = _LoopProcess

    def __init__(self, settings: PoolSettings, collector: Collector, loop: Recursion) -> None:
        super().__init__(settings, collector)
        self.loop = loop
        pipeline, node = collector.stage.pipeline, collector.stage.node
        self.tally = Tally() if pipeline.depth else pipeline.engine.tally(pipeline, node)
        self.has_tickets, self.tickets = settings.flow.delays, 0
        self.common = _Search(has_caller=False)
        self.searches: deque[_Search] = deque()  # those that have records waiting, in turn
        self._of_callers: dict[int, _Search] = {}  # by the id of their context, while it lasts

    def _listen(self) -> None:
        self.stage.streams.listen(self)

    def wake(self) -> None:
        self.deal()

    run_now = wake

    def deal(self) -> None:
        if self._dealing:
            return
        self._dealing = True
        searches, free, source = self.searches, self.free, self.inputs[0]
        try:
            while self.stage.life is _RUNNING and not self._closed:
                if source.record is not EMPTY and self._admit(source):
                    continue
                if not searches:
                    is_over = source.ended and source.record is EMPTY and not self.tickets
                    if is_over and len(free) == len(self.processes):
                        while free:
                            self._release(free.pop())
                    return
                if not free and len(self.processes) >= self.room:
                    return
                search = searches[0]
                waiting = search.waiting
                record, root, key = waiting.pop() if len(waiting) > BREADTH else waiting.popleft()
                if not waiting:
                    searches.popleft()
                elif len(searches) > 1:
                    searches.rotate(-1)
                if root is not None and root.error is not None and search.has_caller:
                    root.abandon(root.error)  # its caller has been told
                elif key is NO_KEY or self.turns.begin(key, record):
                    process: Any = self._process_for(key)
                    if process.give(record, root, search):
                        process.wake()
                else:
                    self.turns.wait(key, (record, root, search))
        finally:
            self._dealing = False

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
        is_backlogged = self.turns.count >= self.window  # so an endless input is not all read
        if search.waiting or is_backlogged or len(self.searches) >= MAX_SEARCHES:
            return False
        handled = exception()
        try:
            # A copy, as we may be within the step of a stage that has entered the context.
            (self._context if context is None else context).copy().run(
                self.queue, search, claim, (source.record,)
            )
        except Exception as error:
            if not self.reject(claim, "recurse", error, handled):
                return True
        source.consume()
        return True

    def queue(self, search: _Search, root: Claim | None, records: Iterable[Any]) -> None:
        loop, waiting, seen = self.loop, search.waiting, search.seen
        unique, key = loop.unique, NO_KEY
        for record in records:
            if unique is not None:
                if (identity := unique(record)) in seen:
                    # A root that has failed gives up its keys, or its retry would do nothing.
                    if (owner := seen[identity]) is None or owner.error is None or owner is root:
                        continue
                elif len(seen) >= loop.max_keys:
                    raise _past_limit(f"{loop.max_keys:,} keys", "max_keys")
                elif type(identity) is not str:
                    check_key(identity, record)
                seen[identity] = None if search.has_caller else root
            if self._key is not None:
                check_key(key := self._key(record), record)
            if len(waiting) + self.turns.count >= loop.max_waiting:
                raise _past_limit(f"{loop.max_waiting:,} records waiting", "max_waiting")
            if not waiting:
                self.searches.append(search)
            waiting.append((record, root and root.share(), key))

    def feed_back(self, process: _LoopProcess, stage: Stage, children: Iterable[Any]) -> None:
        search, root = (process.search, process.root) if process.busy else (self.common, None)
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
            if self.searches and (self.free or len(self.processes) < self.room):
                self.deal()

    def origin(self, stage: Stage) -> tuple[_Ticket | None, Claim | None]:
        """A ticket of the result that `stage` has in hand, and one claim for all its roots."""
        tickets, root = ([], None) if stage.claim is None else unmarked(stage.claim, self)
        return (tickets[0], root) if tickets else (None, None)

    def withdraw(self, is_unwanted: Callable[[Claim], bool], error: Exception) -> bool:
        """Only of callers that have had no turn: the others' records may be children."""

        def is_to_go(root: Claim | None, search: _Search) -> bool:
            return root is not None and not search.has_begun and is_unwanted(root)

        roots: list[Claim | None] = [root for root, _ in self.turns.remove_if(is_to_go)]
        for search in [each for each in self.searches if is_to_go(each.waiting[0][1], each)]:
            self.searches.remove(search)
            roots.append(search.waiting.pop()[1])
        for root in filter(None, roots):
            root.abandon(error)
        self.deal()
        return bool(roots)

    def _queued_claims(self) -> Iterator[Claim | None]:
        yield from self.turns.claims()
        yield from (root for search in self.searches for _, root, _ in search.waiting)

    def _forget_queued(self) -> None:
        self.turns.clear()
        self.searches.clear()

    def _wakers(self) -> Iterator[Stage]:
        yield from super()._wakers()
        for process in self.processes if self.tickets else ():
            yield from process.pipeline.all_stages()


def _past_limit(amount: str, option: str) -> OverflowError:
    return OverflowError(f"recurse has more than {amount}: raise {option}, if it is to go on")


def _process_of(io: IO[Any, Any]) -> _LoopProcess:
    """The nearest around it. The pool may have ended before the stage has had its first step."""
    found = (outer.started_by for outer in io._stage.pipeline.lineage())
    [process, *_] = [process for process in found if type(process) is _LoopProcess]
    return process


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


CHILDREN: Final = declaration_of(children_of)
