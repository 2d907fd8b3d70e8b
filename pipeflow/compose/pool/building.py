"""`pool`: the paper's processes, each dealt the next record when it is free.

             +--> process 1 --+
    --> deal-+                +--> pool -->
             +--> process 2 --+

In the paper each process asks `deal secondary` for work, through `faninany` and `elastic`. Here the
request is the consuming of its last record, which `deal` sees for itself. The pool's own stage
collects the results. Both react to their links by callback, so a record costs them no step.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Final, Literal, TypeVar, overload

from ...arguments import check_choice, check_count, check_seconds
from ...core.io import IO
from ...declare import builtin, declaration_of, named
from ...errors import SpecError
from ...flow import Flow, as_flow, call_of
from ...flow_types import Batches, Selection
from ...graph.declaration import Call, Delay
from ...graph.graph import Block, Element, Pipeline, Use
from ...graph.steps import Place, Placed, Work
from ...graph.traffic import Traffic
from ..keys import check_key_function, check_per_key
from ..supervision import CONNECTOR, Guard, OnError, log_failure
from .auto import AutoDealer
from .collector import Collector
from .dealer import Dealer
from .settings import PoolSettings
from .sizing import DEFAULT_LIMIT

A = TypeVar("A", bound=Any)
B = TypeVar("B")
Relative = TypeVar("Relative", bound=Selection[Any] | Batches[Any])

MAX_PROCESSES: Final = 1_000_000
POOL_TRAFFIC: Final = Traffic("elastic", count=2)  # its room is large, but has an end
SERVER_PATIENCE: Final = 1.0


@overload
def pool(
    flow: Relative, processes: int | Literal["auto"], ordered: bool = True, **options: Any
) -> Relative: ...
@overload
def pool(
    flow: Flow[A, B] | str,
    processes: int | Literal["auto"],
    ordered: bool = True,
    *,
    window: int | None = None,
    on_error: Literal["raise", "isolate"] = "raise",
    max_processes: int | None = None,
    key: Callable[[A], Hashable] | None = None,
    per_key: int | None = None,
    patience: float | None = None,
) -> Flow[A, B]: ...
def pool(  # type: ignore[misc]
    flow: Flow[A, B] | str,
    processes: int | Literal["auto"],
    ordered: bool = True,
    *,
    window: int | None = None,
    on_error: Literal["raise", "isolate"] = "raise",
    max_processes: int | None = None,
    key: Callable[[A], Hashable] | None = None,
    per_key: int | None = None,
    patience: float | None = None,
) -> Flow[A, B]:
    """Run `processes` copies of `flow` at once, each taking the next record when it is free.

    A process is a pipeline within this event loop, not an operating-system process.

    `ordered` results come in the order of their inputs. `window` bounds how many records, and how
    many results, may wait for an earlier one: by default 4,096, or 64 for each process if more.
    What a process keeps for itself, as a batch does, is not counted. With `on_error="isolate"`, an
    error fails that record's receipts, is logged, and the process is rebuilt. With `max_processes`,
    the pool grows while work waits, and shrinks again. Records with the same `key`, which is a
    plain function, are handled one at a time, in order; or else `per_key` at a time. Those that
    wait for their key's turn take no process, but count towards the window. If `flow` delays
    records, as a batch does, a key stays with its process until all its records have left that.

    With `"auto"` for `processes`, the pool measures its records' times and failures, and keeps to
    the size past which more would add little: at most `max_processes`, by default 1,000. It does
    not count a process that has been busy for `patience` seconds, if that is given. Its default
    `window` is 4,096, or four times `max_processes` if more.
    """
    name, is_auto = f"pool({processes})", processes == "auto"
    if patience is not None:
        check_seconds("patience", patience, may_be_zero=False, may_be_endless=True)
        if not is_auto:
            raise ValueError('patience is only for a pool whose size is "auto"')
    if processes == "auto":
        processes, max_processes = 1, DEFAULT_LIMIT if max_processes is None else max_processes
    limit = processes if max_processes is None else max_processes
    if not isinstance(processes, int) or not isinstance(limit, int):
        raise TypeError('processes and max_processes are whole numbers, or processes is "auto"')
    if key is not None:
        check_key_function(key)
    check_per_key(per_key, key)
    if not 1 <= processes <= limit <= MAX_PROCESSES:
        raise ValueError(f"a pool needs 1 <= processes <= max_processes <= {MAX_PROCESSES:,}")
    if window is not None:
        check_count("the window", window)
    check_choice("on_error", on_error, "raise", "isolate")
    if not as_flow(flow).graph.takes_input:
        raise SpecError("the flow of a pool must take input, but it begins with a source")
    settings = PoolSettings(
        _pooled(as_flow(flow)),
        processes,
        limit,
        ordered,
        window or max(4096, 4 * limit if is_auto else 64 * processes),
        key,
        per_key or 1,
        log_failure if on_error == "isolate" else None,
        is_auto,
        patience,
    )
    return named(_pool(settings), name)


def _pooled(flow: Flow[A, B]) -> Flow[A, B]:
    """With each stage that has a form for a pool in that form."""

    def changed(pipelines: tuple[Pipeline, ...]) -> tuple[Pipeline, ...]:
        return tuple(tuple(map(change, pipeline)) for pipeline in pipelines)

    def change(element: Element) -> Element:
        if isinstance(element, Block):
            return replace(element, pipelines=changed(element.pipelines))
        if isinstance(element, Use) and element.call and element.call.declaration.pooled:
            return replace(element, call=element.call.declaration.pooled(element.call))
        return element

    has_any = any(node.call.declaration.pooled for node in flow.graph.nodes)
    return Flow(changed(flow.pipelines), flow.stages) if has_any else flow


def server_pool(
    flow: Flow[A, B], processes: int | Literal["auto"] | None, most: int, first: int = 1
) -> Flow[A, B]:
    """The pool of a server that has at most `most` clients, for its `processes` setting.

    With None it begins with `first`, and grows whenever work waits. With `"auto"` it finds its own
    size, but does not count a process that has been busy for a second, as an idle client's is.
    """
    return pool(
        flow,
        min(first, most) if processes is None else processes,
        ordered=False,
        on_error="isolate",
        max_processes=None if isinstance(processes, int) else most,
        patience=SERVER_PATIENCE if processes == "auto" else None,
    )


def special_pool(flow: Flow[A, B], processes: int, name: str, **settings: Any) -> Flow[A, B]:
    """A pool that is part of another stage, with `settings` that users cannot give."""
    return named(_pool(replace(call_of(pool(flow, processes)).args[0], **settings)), name)


def _guarded(call: Call, guard: Guard, on_error: OnError) -> Call:
    [settings] = call.args
    # A process that holds nothing but its one record needs no guards within.
    is_simple = settings.is_stateless and not settings.flow.delays
    flow = settings.flow if is_simple else guard(settings.flow, on_error)
    return replace(call, args=(replace(settings, flow=flow, on_error=on_error),))


@builtin(
    "pool",
    delay=Delay.MAYBE_ANY,
    discards_output=True,
    in_specs=False,
    inner=lambda settings: settings.flow,
    guarded=_guarded,
    traffic=POOL_TRAFFIC,
)
def _pool(settings: PoolSettings) -> Placed[Any, Any]:
    def check_first(place: Place) -> Work[Any, Any]:
        settings.fed.graph.check()
        return lambda io: _run(io, settings)

    return Placed(check_first)


async def _run(io: IO[Any, Any], settings: PoolSettings) -> None:
    run, stage = io._stage.pipeline.engine, io._stage
    if not io._stage.pipeline.depth:
        calls = (node.call for node in settings.flow.graph.nodes)
        # The name of a stage that specifications know may have secrets among its operands.
        run.itemized.update(call for call in calls if not call.declaration.in_specs)
    # A process that keeps everything until end of file has no order to keep.
    is_ordered = settings.ordered and not io.at_end and not settings.flow.graph.keeps_receipts
    window = settings.window if is_ordered else None
    marks = (is_ordered and settings.flow.delays) or (
        settings.has_lasting_turns and settings.make_dealer is None
    )
    collector = Collector(stage, window, marks=marks)
    dealer = (settings.make_dealer or (AutoDealer if settings.is_auto else Dealer))(
        settings, collector
    )
    if isinstance(dealer, AutoDealer):
        run.sized[stage] = dealer
    stage.counted_by = lambda: (dealer.taken, collector.written)
    run.pools.append(dealer)
    try:
        await collector.run(io.addpipe(CONNECTOR | _deal(dealer)))
    finally:
        run.pools.remove(dealer)
        dealer.close()


@builtin("deal", outputs=None, effects=True, in_specs=False, delay=Delay.MAYBE_ANY)
async def _deal(io: IO[Any, Any], dealer: Dealer) -> None:
    await dealer.run(io._stage)


POOL: Final = declaration_of(_pool)
