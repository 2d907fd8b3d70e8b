"""A flow as a service: many callers at once, each awaiting the result of its own record.

    calls --> supervised(your flow, each stage under a guard --> results)

Each call is a receipt. `results` sees by its receipts whose a result is, and the caller is answered
when the receipt settles, so only once every branch has finished with the record.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from threading import get_ident
from typing import Any, Final, Generic, TypeVar

from ...arguments import check_count
from ...core.engine import Engine, Mode
from ...core.io import IO
from ...core.link import EMPTY
from ...core.receipts import Claim
from ...core.run import Run
from ...core.stage import Stage
from ...core.states import Count, State
from ...core.waiting import Bell, Waiter
from ...declare import builtin
from ...errors import Dropped, SpecError, Stalled
from ...flow import Flow, In, Out, pipe
from ...graph.declaration import OUTPUT
from ...graph.graph import Connector, Graph, Port
from ...log import Logger
from ..supervision import supervised
from .admission import Admission
from .calls import CallerLeft, Overloaded, ServiceCall, ServiceClosed
from .guards import counted, guarded
from .reentry import wait_from_within
from .stranded import StrandedWatch
from .streams import READ_AHEAD, StreamCall

Kind = TypeVar("Kind", bound=ServiceCall)

log = Logger("pipeflow.service")

_FROM_CALLS: Final[Flow[Any, Any]] = Flow(((Connector(OUTPUT, 0),),))
_DRAIN_CHECK: Final = 0.01  # seconds


class Service(Generic[In, Out]):
    """What `flow.service()` yields. Call it from any task of the event loop that it runs in."""

    run: Run

    def __init__(self, flow: Flow[In, Out], max_calls: int) -> None:
        self._graph, self._max_calls = flow.graph, max_calls
        self._closed = ""  # why
        self._thread = get_ident()
        self._last_error: Exception | None = None
        self._within = ContextVar("within this service", default=False)
        self._ends_in_sink = _may_be_sink(flow.graph)
        protected = pipe(guarded(flow, self._note_failure))
        self._stages = list(counted(protected.graph))
        if flow.graph.gives_output:
            protected |= _results()
        self._flow = _FROM_CALLS | supervised(protected, self._note_failure)

    def _attach(self, run: Engine) -> None:
        if not hasattr(self, "run"):
            self.run, self._engine, self._sleep = run.handle, run, run.dispatcher.loop.sleep
            self._line = Admission(run, self._graph)
            [calls] = run.root.stages
            calls.on_cancel = lambda: self._close("it was cancelled")
            self._base = run.context.copy()  # the variables of the block that started it
            self._base.run(self._within.set, True)
            self._inherited = list(self._base.items())

    @property
    def pending(self) -> int:
        """How many calls are waiting or under way."""
        return self._line.unfinished

    def counts(self) -> list[Count]:
        """How many records each stage has taken and written. Stages of one name are added up."""
        totals = {call.name: Count(call.name, 0, 0) for call in self._stages}
        for row in self.run.counts():
            before = totals.get(row.name, Count(row.name, 0, 0))
            total = Count(row.name, before.taken + row.taken, before.written + row.written)
            total.failed, total.retries = before.failed + row.failed, before.retries + row.retries
            total.retrying = before.retrying + row.retrying
            totals[row.name] = total.sized(row.processes, row.reason)
        return list(totals.values())

    async def call(self, record: In, *, timeout: float | None = None) -> Out:
        """Send `record` through the flow, and return its result. From a sink, that is None.

        Raises `StageError` or `Stalled` if the record was caught up in one, `Dropped` if it was
        filtered out, `Unfinished` if the service was cancelled, and `Overloaded` or `ServiceClosed`
        if it was not started. A call that cannot be answered within `timeout` seconds is refused as
        soon as that is clear; one that was started and is late raises `TimeoutError`.

        A call that is cancelled or late is withdrawn if it still waits, and else runs on.
        """
        call = self._start(record, timeout, ServiceCall)
        try:
            if not call.settled:
                await call.sleep(call)
        finally:
            self._line.leave(call)
        if not call.is_answered:
            call.raise_failure()
        if len(call.results) == 1:
            return call.results[0]  # type: ignore[no-any-return]
        if call.results:
            raise ValueError(f"the record had {len(call.results)} results: use call_all for that")
        if call.reached_end and self._ends_in_sink:
            return None  # type: ignore[return-value]
        hint = "; a stage that is a sink says so with io.delivered()" if self._ends_in_sink else ""
        raise Dropped(f"the record had no result{hint}")

    async def call_all(self, record: In, *, timeout: float | None = None) -> list[Out]:
        """`call`, for a flow in which a record may have any number of results."""
        call = self._start(record, timeout, ServiceCall)
        try:
            if not call.settled:
                await call.sleep(call)
        finally:
            self._line.leave(call)
        call.raise_failure()
        return call.results

    def stream(self, record: In) -> "_Streaming[Out]":
        """For `async with`: send `record` through the flow, and iterate over its results.

        They come as they are made. A slow reader holds back only the process of a pool that is
        making them. After the last, iteration ends or raises what `call_all` would. Leaving the
        block before that cancels the work for this call.
        """
        return _Streaming(self, record)

    def _start(self, record: In, timeout: float | None, kind: type[Kind]) -> Kind:
        line = self._line
        if self._closed or self._engine.stopping:
            reason = self._closed or "it is ending"
            raise ServiceClosed(f"the service takes no more calls: {reason}")
        if line.unfinished >= self._max_calls:
            raise Overloaded(f"{self._max_calls:,} calls are unfinished, which is max_calls")
        if get_ident() != self._thread:
            raise RuntimeError("a service must be called in the event loop that it runs in")
        if timeout is not None:
            line.check_time(timeout)
        if context := copy_context():
            for variable, value in self._inherited:
                if variable not in context:
                    context.run(variable.set, value)
        call = kind(line, record, context or self._base.copy())
        call.sleep = self._sleep
        if context and self._within.get():
            call.sleep = partial(wait_from_within, self._engine, line)
            call.bypass_pools()
        if kind is StreamCall:
            call.bypass_pools()
        line.join(call, timeout)
        return call

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, Stalled):
            log.error("the service stalled, and will be rebuilt", report=str(error))
        elif getattr(error, "has_receipts", False):
            pass  # such as a call's second failure, on another branch
        elif error not in self._line.told and not isinstance(error, CallerLeft):
            log.error("a stage failed, and no caller was waiting for it", exc_info=error)
            if self._engine.stopping:
                self._last_error = self._last_error or error

    async def _feed(self, io: IO[Any, Any]) -> None:
        self._attach(io._stage.pipeline.engine)
        self._engine.itemized.update(self._stages)
        self._within.set(True)
        line, flow = self._line, io.addpipe(self._flow)
        line.write_to(io._stage.outputs[0])
        watch = StrandedWatch(line, io._stage)
        try:
            while not (io.stopping and line.is_empty) and io.connected():
                await io.wait(line.done)
        finally:
            watch.alarm.cancel()
        self._close("its flow has ended")
        io.sever_output()
        # A source within the flow may be a table, and no call must be answered from half of one.
        while line.unfinished and flow.running and _has_side_input(self._graph):
            await io.wait(flow.ended, _DRAIN_CHECK)
        flow.stop_sources()
        while flow.running:
            await io.wait(flow.ended)

    def _close(self, reason: str) -> None:
        self._closed = self._closed or reason
        if hasattr(self, "run"):
            self._line.close(reason)


class _Streaming(Generic[Out]):
    """The block of `Service.stream`. Leaving it never waits, so a generator may be closed in it."""

    def __init__(self, service: Service[Any, Out], record: Any) -> None:
        self._service, self._record = service, record

    async def __aenter__(self) -> AsyncIterator[Out]:
        self._call: StreamCall[Out] = self._service._start(self._record, None, StreamCall)
        return self._call

    async def __aexit__(self, *_: object) -> None:
        self._call.leave()


@asynccontextmanager
async def serve(
    flow: Flow[In, Out], *, grace: float | None, plain: bool | Mode, max_calls: int
) -> AsyncIterator[Service[In, Out]]:
    check_count("max_calls", max_calls)
    if not flow.graph.takes_input:
        raise SpecError("the flow of a service must take input: its records come from its callers")
    service = Service(flow, max_calls)
    calls = Flow[Any, Any](_calls(service).pipelines, flow.stages)
    try:
        async with calls.start(grace=grace, plain=plain, on_timeout="log") as run:
            service._attach(run._engine)
            (calls | pipe(flow)).graph.check()
            yield service
    finally:
        service._close("it has ended")
    if service._last_error is not None:
        raise service._last_error


@builtin(
    "calls",
    inputs=0,
    effects=True,
    acknowledges=True,
    hidden=True,
    in_specs=False,
    needs=lambda service: [service._flow],
)
async def _calls(io: IO[Any, Any], service: Service[Any, Any]) -> None:
    try:
        await service._feed(io)
    finally:
        service._close("it was cancelled")


@builtin("results", outputs=0, hidden=True, in_specs=False)
async def _results(io: IO[Any, Any]) -> None:
    await _Results(io._stage).run()


class _Results(Waiter):
    """As the reader of the flow's output, it gives each result to the calls that it came of."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.dispatcher)
        self.parked = True
        self._stage, self._inputs = stage, stage.inputs
        self._ended = Bell(self._wakers, State.INPUT)

    async def run(self) -> None:
        self._stage.streams.listen(self)
        self._stage.streams.take_by(self._take)
        self.wake()
        while not (self._inputs[0].ended and self._inputs[0].record is EMPTY):
            await self._stage.io.wait(self._ended)

    def wake(self) -> None:
        link = self._inputs[0]
        if not link.offer_again() and link.ended:
            self._ended.ring()

    def _take(self, record: Any, claim: Claim | None, now: bool) -> bool:
        if type(claim) is ServiceCall:
            claim.results.append(record)
            claim.reached_end = True
        elif type(claim) is StreamCall and len(claim.unread) < READ_AHEAD:
            claim.put(record)
        elif claim is not None:
            calls = [receipt for receipt in claim.receipts() if isinstance(receipt, ServiceCall)]
            for call in calls:
                if isinstance(call, StreamCall) and not call.has_room:
                    call.on_room = self.wake
                    return False
            for call in calls:
                (call.put if isinstance(call, StreamCall) else call.results.append)(record)
            claim.reach_end()
        return True

    def _wakers(self) -> Iterator[Stage]:
        link = self._inputs[0]
        if link.record is EMPTY and link.producer is not None:
            yield link.producer.owner


def _has_side_input(graph: Graph) -> bool:
    return any(
        (any(node.inputs[1:]) and not node.call.declaration.merges)
        or (node.call.inner is not None and _has_side_input(node.call.inner.graph))
        for node in graph.nodes
    )


def _may_be_sink(graph: Graph) -> bool:
    if not isinstance(graph.exit, Port):
        return False
    call = graph.exit.node.call
    if (inner := call.inner) is not None:
        return _may_be_sink(inner.graph)
    if call.declaration.merges:  # as after a branch, of which one way may end in a sink
        return any(node.call.declaration.outputs == 0 for node in graph.nodes)
    return call.declaration.effects or call.declaration.outputs == 0
