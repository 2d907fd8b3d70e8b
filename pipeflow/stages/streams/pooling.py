"""`pool`: copies of a stage that work at once."""

from dataclasses import replace
from inspect import signature
from typing import Any, Literal, TypeVar

from ...extend import (
    IO,
    Delay,
    Flow,
    Place,
    Placed,
    Scanner,
    Work,
    as_flow,
    builtin,
    declaration_of,
)
from ...extend.flows import Call, call_of, calls_in, pipe
from ...extend.pools import POOL_TRAFFIC, Guard, OnError
from ...extend.pools import pool as pool_of
from ..files.stages import write_bytes, write_file
from .routing import connector
from .subroutines import check, read_flow, with_output

A = TypeVar("A")
B = TypeVar("B")


def _operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "processes": "auto"
        if scanner.keyword("AUTO")
        else scanner.require(scanner.integer(), "a number of processes, or AUTO"),
        "ordered": not scanner.keyword("UNORDERED"),
        "flow": read_flow(scanner),
    }


def _guarded(call: Call, guard: Guard, on_error: OnError) -> Call:
    given = signature(call.declaration.function).bind(*call.args, **call.kwargs).arguments
    pooled = call_of(pool_of(**given))
    assert pooled.declaration.guarded is not None
    return replace(pooled.declaration.guarded(pooled, guard, on_error), text=call.name)


@builtin(
    "POOL",
    operands=_operands,
    delay=Delay.MAYBE_ANY,
    effects=True,
    discards_output=True,
    inner=lambda flow, *args, **options: as_flow(flow),
    guarded=_guarded,
    traffic=POOL_TRAFFIC,
)
def pool(
    flow: Flow[A, B] | str, processes: int | Literal["auto"], *, ordered: bool = True
) -> Placed[A, B]:
    """Run n copies of a stage, a subroutine or a pipeline. Each takes a record when it is free.

    `glob *.log | pool 4 command gzip {}` does the work of `xargs -P 4`. Results come in the order
    of their records, unless UNORDERED is given. A pipeline goes in parentheses, with || for |. From
    Python, `pf.pool` has more options. With AUTO, the pool finds its own size.

    Syntax:
        POOL {n, AUTO} [UNORDERED] {stage, (pipeline)}

    Example:
        literal fig lime| split | pool 2 command echo ripe {}
        => ripe fig
        => ripe lime
    """
    pooled = connector() | pool_of(flow, processes, ordered)

    replacing = [declaration_of(write_file), declaration_of(write_bytes)]
    for call in calls_in(pipe(flow).graph.nodes):
        if processes != "auto" and processes > 1 and call.declaration in replacing:
            raise ValueError(
                f'each process would replace the file of "{call.name}": put it after the pool'
            )

    async def run(io: IO[A, B]) -> None:
        await io.callpipe(with_output(io, pooled))

    def choose(place: Place) -> Work[A, B]:
        check(pipe(connector() | flow))
        return run

    return Placed(choose)
