"""What a running stage can learn of the flow around it, and share with its copies in a pool."""

from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from contextvars import copy_context
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ..core.io import IO
from ..core.subpipeline import Subpipeline
from ..core.waiting import Waiter
from ..graph.declaration import Call
from ..graph.graph import Node, Port

T = TypeVar("T")


def shared(io: IO[Any, Any], key: Hashable, make: Callable[[], T]) -> T:
    """The one object that the stages of this run know by `key`, for as long as any has it."""
    objects = io._stage.pipeline.engine.shared.setdefault(shared, WeakValueDictionary())
    found: T | None = objects.get(key)
    if found is None:
        found = objects[key] = make()
    return found


def spawn(io: IO[Any, Any], work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
    """Run `work()` in a task that the run waits for at its end, but never cancels.

    It must handle its own errors. For anything that can be cancelled, use a `Helper`.
    """
    io._stage.dispatcher.loop.spawn(work, name, copy_context())


def awaiting_task(io: IO[Any, Any]) -> object:
    """The task that started the run, if that is now waiting for it to end; or else None."""
    engine = io._stage.pipeline.engine
    return engine.starter if engine.root.ended.waiters else None


def when_ended(io: IO[Any, Any], callback: Callable[[bool], object]) -> None:
    """Call back, with whether it succeeded, once all that could fail with this stage has ended.

    That is the whole run, or the part of it whose failure is its own, such as a connection's. The
    latest callback comes first, so that each can undo its own work.
    """
    pipeline = _failing_together(io)
    pipeline.ended.waiters.insert(0, _Callback(io, lambda: callback(not pipeline.cancelled)))


def shared_by_copies(io: IO[Any, Any], make: Callable[[], T]) -> T:
    """As `shared`, among those of a pool's copies of this stage that its failure would cancel."""
    return shared(io, (_failing_together(io), *nesting(io)), make)


def _failing_together(io: IO[Any, Any]) -> Subpipeline:
    pipeline = io._stage.pipeline
    while pipeline.parent is not None and not pipeline.isolated:
        pipeline = pipeline.parent
    return pipeline


class _Callback(Waiter):
    def __init__(self, io: IO[Any, Any], function: Callable[[], object]) -> None:
        super().__init__(io._stage.dispatcher)
        self._function = function

    def wake(self) -> None:
        self._function()


def nesting(io: IO[Any, Any], node: Node | None = None) -> Iterator[Node]:
    """The stage's own node, then those of the stages that it runs within, such as a pool."""
    yield node or io._stage.node
    yield from filter(None, (pipeline.issuer for pipeline in io._stage.pipeline.lineage()))


def upstream(io: IO[Any, Any], node: Node) -> Iterator[Call]:
    """The stages that records pass, by primary inputs, on their way to `node`: the last first."""
    for each in nesting(io, node):
        seen = {each}
        while isinstance(end := each.inputs[0], Port) and end.node not in seen:
            seen.add(each := end.node)
            is_guard = each.call.declaration.hidden
            yield from reversed(list(calls_in([each]))) if is_guard else [each.call]


def calls_in(nodes: Iterable[Node]) -> Iterator[Call]:
    """These stages, and those of the flows that they are declared to run."""
    for node in nodes:
        yield node.call
        if (inner := node.call.inner) is not None:
            yield from calls_in(inner.graph.nodes)
