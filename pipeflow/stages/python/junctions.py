"""Flows that join and part, with no labels to write: `merge`, `tee` and `branch`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast, overload

from typing_extensions import TypeVar

from ...extend import IO, EndOfFile, Flow, SpecError, Traffic, as_flow, builtin
from ...extend.flows import Label, Port, Selection, call_of, label, pipe
from ...extend.pools import special_pool
from ..streams.routing import faninany
from ..text.wrapping import not_
from .functions import filter, name_of

A = TypeVar("A", bound=Any, default=Any)
B = TypeVar("B", default=Any)
C = TypeVar("C", default=Any)


def merge(*flows: Flow[Any, B] | str) -> Flow[Any, B]:
    """A source that writes the records of these sources, from whichever has one.

    Each source's records keep their order, and none is starved. It ends when they all have.
    """
    if not flows:
        raise ValueError("merge needs at least one flow")
    sources = [pipe(flow) for flow in flows]
    for source in sources[1:]:
        entry = source.graph.entry
        if isinstance(entry, Port) and entry.node.call.declaration.stateless:
            raise SpecError(f'merge joins sources, but nothing would feed "{entry.node.name}"')
    join = _faninany()
    return pipe(*(source | join for source in sources))


def tee(*flows: Flow[A, Any] | str) -> Selection[A]:
    """Give each record to these flows in turn, and then pass it on. Their results are discarded.

    A record's receipts wait for all of them. One that ends early is left out from then on.
    """
    if not flows:
        raise ValueError("tee needs at least one flow")
    split = label(_fanout())
    others = (split | _fed(flow, "tee").discarding() for flow in flows)
    return cast(Selection[A], pipe(split, *others))


@builtin(
    "fanout",
    outputs=None,
    effects=True,
    retries=True,
    ends_with_output=True,
    discards_output=True,
    in_specs=False,
    traffic=Traffic("each", first=1),
)
async def _fanout(io: IO[A, A]) -> None:
    """The primary output comes last, so no record passes on that the other flows have not seen."""
    others = range(1, io.streams)
    async for record in io:
        for stream in others:
            try:
                if io.connected(stream):
                    await io.output(record, stream)
            except EndOfFile:
                pass
        await io.output(record)


@overload
def branch(
    test: Callable[[A], object], yes: Flow[A, B] | str, *, ordered: bool = True
) -> Flow[A, A | B]: ...
@overload
def branch(
    test: Callable[[A], object],
    yes: Flow[A, B] | str,
    no: Flow[A, C] | str,
    *,
    ordered: bool = True,
) -> Flow[A, B | C]: ...
def branch(
    test: Callable[[Any], object],
    yes: Flow[Any, Any] | str,
    no: Flow[Any, Any] | str | None = None,
    *,
    ordered: bool = True,
) -> Flow[Any, Any]:
    """Send each record through `yes` if `test`, plain or async, is true, and else through `no`.

    Without `no`, those records pass unchanged. The results of both ways come in the order of their
    records, even if a way has a pool or a batch in it; without `ordered`, as they are ready.
    """
    ways = [None if way is None else _fed(way, "branch") for way in (yes, no)]
    select: Flow[Any, Any] = filter(test)
    if _is_sink(ways[0]):  # results can leave a flow only by its first pipeline
        select, ways = not_(select), ways[::-1]
    split, join = label(select), _faninany()
    pipelines = [split if way is None else split | way for way in ways]
    flow = pipe(*(way if _is_sink(way) else way | join for way in pipelines))
    if not (ordered and flow.delays) or any(map(_is_sink, ways)):
        return flow
    # A pool knows which record each result came of, and puts them back in order.
    name = f"branch({name_of(test)})"
    return special_pool(flow, 1, name, restarts=False)


def _faninany() -> Label[Any, Any]:
    """One whose order `check` need not warn of."""
    call = call_of(faninany())
    declaration = replace(call.declaration, traffic=Traffic("any", unordered=True))
    return Label(replace(call, declaration=declaration))


def _fed(flow: Flow[A, B] | str, by: str) -> Flow[A, B]:
    """`flow`, with its labels kept to itself."""
    if not as_flow(flow).graph.takes_input:
        raise SpecError(f"each flow of {by} must take input, but one begins with a source")
    return pipe(flow)


def _is_sink(flow: Flow[Any, Any] | None) -> bool:
    return flow is not None and flow.graph.ends_in_sink
