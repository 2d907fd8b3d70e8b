"""Starting a flow afresh when it fails, while its neighbours notice nothing.

The flow is the subroutine of a supervising stage. It borrows that stage's streams, so records pay
nothing for the supervision, and when it fails the streams come back intact.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, TypeVar

from ..core.io import IO
from ..core.link_states import StreamState
from ..declare import builtin
from ..errors import SpecError, StageError, Stalled, Unfinished
from ..flow import Flow, as_flow, pipe
from ..graph.declaration import Call, Delay
from ..graph.graph import Connector
from ..graph.steps import check_callback
from ..log import Logger, RareWarnings

A = TypeVar("A")
B = TypeVar("B")
OnError = Callable[[Exception], object]
Guard = Callable[[Flow[Any, Any], OnError], Flow[Any, Any]]  # see `service.guards`

log = Logger("pipeflow.pool")

CONNECTOR: Final[Flow[Any, Any]] = Flow(((Connector(),),))


def supervised(flow: Flow[A, B], on_error: OnError | None, *, again: bool = False) -> Flow[A, B]:
    """A stage that runs `flow`, and starts it afresh for the next record after it has failed.

    A failure fails the receipts of the records that were within the flow, and is then passed to
    `on_error`; if that is None, it ends the run as usual. With `again`, a flow that ends before its
    input does is started afresh too. Each start uses up a record, so nothing can spin.
    """
    check_callback(on_error, "on_error")
    return _supervisor(_Forms(as_flow(flow)), on_error, again)


def log_failure(error: Exception) -> None:
    """An `on_error` that logs. An exception with `deliberate = True` is an answer, not a fault."""
    if not getattr(error.__cause__, "deliberate", False):
        log.error(
            "a process failed, and will be rebuilt", error=str(error), exc_info=error.__cause__
        )


class _Forms:
    """A flow with its connectors, for the end of a pipeline and for anywhere else."""

    def __init__(self, flow: Flow[Any, Any]) -> None:
        self.flow = flow
        self.last = self.writing = (CONNECTOR | pipe(flow)).discarding()
        if flow.graph.gives_output:
            self.writing = CONNECTOR | pipe(flow) | CONNECTOR
        self.warnings = RareWarnings(log)


def _guarded(call: Call, guard: Guard, on_error: OnError) -> Call:
    """In a service its stages fail one by one, and its own `on_error` still hears of that."""
    forms, own, again = call.args

    def tell_both(error: Exception) -> None:
        on_error(error)
        if own is not None:
            own(error)

    return replace(call, args=(_Forms(guard(forms.flow, tell_both)), tell_both, again))


@builtin(
    "supervisor",
    delay=lambda forms, *_: Delay.UNKNOWN if forms.flow.delays else Delay.NONE,
    effects=True,
    discards_output=True,
    hidden=True,
    in_specs=False,
    inner=lambda forms, *_: forms.flow,
    guarded=_guarded,
)
async def _supervisor(
    io: IO[Any, Any], forms: _Forms, on_error: OnError | None, again: bool
) -> None:
    flow = forms.last if io.at_end else forms.writing
    await keep_running(io, flow, on_error, forms.warnings if again else None)


async def keep_running(
    io: IO[Any, Any],
    flow: Flow[Any, Any],
    on_error: OnError | None,
    again: RareWarnings | None = None,
) -> None:
    """Call `flow`, which has its connectors, until input 0 ends."""
    stage = io._stage
    has_outputs = bool(stage.streams.open_outputs) and not io.at_end
    while True:
        link = stage.inputs[0]
        before, had_record = link.consumed, io.input_state() is StreamState.WAITING
        link.start_afresh()
        error: Exception | None = None
        try:
            await stage.pipeline.call(stage, flow, catch=on_error is not None)
        except (StageError, Stalled, SpecError) as failure:
            if on_error is None:
                raise
            error = failure
            stage.pipeline.call_failed()
        is_stuck = had_record and stage.inputs[0] is link and link.consumed == before
        if error is None and (again is None or (has_outputs and not stage.streams.open_outputs)):
            return
        if (is_stuck or (error and stage.inputs[0].peeked)) and _has_record(io):
            await io.peek()
            io.fail(error or Unfinished("the flow ended without taking the record"))
            if error is None and on_error is None:
                return  # even a fresh one takes nothing
            io.consume()
        if error is not None and on_error is not None:
            on_error(error)
        await io.either(0, None)
        if not _has_record(io):
            return
        if error is None and on_error is not None and again is not None:
            again.warn("the flow ended, and is started afresh", cure="have it read to end of file")


def _has_record(io: IO[Any, Any]) -> bool:
    return io.input_state() is StreamState.WAITING
