"""Stages that add records to a stream, or take it to its end."""

import os
from functools import partial
from typing import Any, Literal, TypeVar

from ...extend import (
    IO,
    EndOfFile,
    Flow,
    Place,
    Placed,
    Scanner,
    Sink,
    Source,
    Traffic,
    Work,
    as_flow,
    builtin,
    inline,
)
from ...extend.flows import calls_in, flow_of, pipe
from ...extend.operands import read_string
from ..neighbours import upstream
from .routing import connector
from .subroutines import check

T = TypeVar("T")


@builtin(
    "LITERAL",
    operands=lambda scanner: {"text": scanner.rest()},
    traffic=Traffic("prefix", originates=True),
)
def literal(text: str = "") -> Placed[str, str]:
    """Write the text, with any blanks around it, and then pass the input.

    Syntax:
        LITERAL [text]

    Example:
        literal second| literal first
        => first
        => second
    """
    return _before_input(text)


def _before_input(text: str) -> Placed[str, str]:
    async def run(io: IO[str, str]) -> None:
        await io.output(text)
        io.short()

    return Placed(lambda place: Source(lambda io: (text,)) if place.first else run)


def _strliteral_operands(scanner: Scanner) -> dict[str, Any]:
    where = scanner.keyword("PREFACE", "APPEND", "IFEMPTY") or "preface"
    conditional = where != "ifempty" and bool(scanner.keyword("CONDitional"))
    return {"text": read_string(scanner) or "", "where": where, "conditional": conditional}


@builtin("STRLITeral", operands=_strliteral_operands, traffic=Traffic("straight", originates=True))
def strliteral(
    text: str = "",
    where: Literal["preface", "append", "ifempty"] = "preface",
    *,
    conditional: bool = False,
) -> Work[str, str]:
    """Write a string before or after the input.

    CONDITIONAL writes it only if there is input, and IFEMPTY only if there is none.

    Syntax:
        STRLITeral [{PREFACE, APPEND} [CONDitional], IFEMPTY] [dstring]

    Example:
        literal fig| strliteral append /the end/
        => fig
        => the end
    """
    if where not in ("preface", "append", "ifempty") or (conditional and where == "ifempty"):
        raise ValueError('where must be "preface", "append" or, unconditionally, "ifempty"')
    if where == "preface" and not conditional:
        return _before_input(text)

    async def run(io: IO[str, str]) -> None:
        try:
            await io.peek()
        except EndOfFile:
            if not conditional:
                await io.output(text)
            return
        if where == "append":
            async for record in io:
                await io.output(record)
        if where != "ifempty":
            await io.output(text, holds=())
        io.short()

    return run


@builtin("HOLE", effects=True, traffic=Traffic("sink"))
def hole() -> Sink[Any]:
    """Consume every record, and write none. Its reader sees end of file only after it has.

    The records count as delivered: they were discarded on purpose.

    Example:
        literal fig| hole | count lines
        => 0
    """
    return Sink(inline("None"))


def _stage_operand(scanner: Scanner) -> dict[str, Any]:
    return {"source": flow_of(scanner.registry.read_stage(scanner))}


def _to_caller(source: Flow[Any, T] | str) -> Flow[Any, Any]:
    flow = pipe(as_flow(source)) | connector()
    flow.graph  # noqa: B018 - a stage that writes nothing is refused here
    return flow


def _ends(source: Flow[Any, T] | str) -> bool:
    return not any(call.is_endless for call in calls_in(_to_caller(source).graph.nodes))


@builtin("APPEND", effects=True, ends=_ends, operands=_stage_operand)
def append(source: Flow[Any, T] | str) -> Work[T, T]:
    """Pass the input, then run another stage as a first stage and pass what it writes.

    If nothing takes the output of `append`, the stage runs at once. A file that it is to read must
    exist before anything runs, unless an earlier stage may make it.

    Syntax:
        APPEND stage

    Example:
        literal fig| append literal lime
        => fig
        => lime
    """
    flow = _to_caller(source)

    async def run(io: IO[T, T]) -> None:
        try:
            if io.connected():
                async for record in io:
                    await io.output(record)
        except EndOfFile:
            pass
        io.sever_input()
        await io.callpipe(flow)

    return _checked(flow, run)


def _checked(flow: Flow[Any, Any], run: Work[T, T]) -> Placed[T, T]:
    def choose(place: Place) -> Work[T, T]:
        check(flow, partial(_may_be_made_before, place))
        return run

    return Placed(choose)


def _may_be_made_before(place: Place, path: str) -> bool:
    """Whether an earlier stage writes to this file, or runs a program or a function that might."""
    if not place.first and not any(upstream(place)):
        return True  # it is in a subroutine, and cannot see what comes before
    for node in upstream(place):
        call, kind = node.call, node.call.declaration
        operands = [
            o for o in (*call.args, *call.kwargs.values()) if isinstance(o, str | os.PathLike)
        ]
        if kind.effects and os.path.realpath(path) in map(os.path.realpath, operands):
            return True
        if (kind.effects and not kind.stepped) or call.inner or (kind.inputs and not kind.in_specs):
            return True
    return False


@builtin("PREFACE", ends=_ends, operands=_stage_operand)
def preface(source: Flow[Any, T] | str) -> Work[T, T]:
    """Run another stage as a first stage and pass what it writes, then pass the input.

    Syntax:
        PREFACE stage

    Example:
        literal fig| preface literal lime
        => lime
        => fig
    """
    flow = _to_caller(source)

    async def run(io: IO[T, T]) -> None:
        await io.callpipe(flow)
        io.short()

    return _checked(flow, run)
