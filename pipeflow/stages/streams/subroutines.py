"""Subroutine pipelines: a specification with connectors, used as a stage."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...extend import (
    IO,
    Delay,
    Flow,
    Graph,
    Place,
    Placed,
    Scanner,
    SpecError,
    Traffic,
    Work,
    builtin,
)
from ...extend.flows import INPUT, OUTPUT, Call, Connector, call_of, flow_of, pipe
from ...extend.operands import parse
from .routing import connector

if TYPE_CHECKING:  # A short run should not load this.
    from ...extend.pools import Guard, OnError

_NAME = re.compile(r"[^\W\d][\w-]*")
_MAX_STREAMS = 1000


def subroutine(
    name: str, specification: Flow[Any, Any] | str, *, stages: Iterable[Any] = ()
) -> Callable[[], Flow[Any, Any]]:
    """Make a kind of stage of a pipeline, whose connectors stand for that stage's streams.

        shout = pf.subroutine("shout", "*: | xlate upper | insert /!/ after | *:")

    Use it like any other: `shout()` in Python, or by name with `stages=[shout]` or `--import`.
    `stages` are those of your own that the specification names. Raises `SpecError`.
    """
    if not _NAME.fullmatch(name):
        raise SpecError(f'"{name}" cannot name a stage: use letters, digits, "_" and "-"')
    return _kind_of_stage(name, pipe(specification, stages=stages), str(specification))


def _kind_of_stage(name: str, flow: Flow[Any, Any], text: str) -> Callable[[], Flow[Any, Any]]:
    inputs, outputs = (_streams(flow.graph, side) for side in (INPUT, OUTPUT))

    async def run(io: IO[Any, Any]) -> None:
        while io.streams < max(inputs, outputs):
            io.add_stream()
        if inputs == 0 and outputs <= 1:
            await io.callpipe(flow)  # through which a stop reaches the sources within
        else:
            io.addpipe(flow)  # for good, so each end of file passes at once, as if written in place

    def choose(place: Place) -> Work[Any, Any]:
        check(flow)
        return run

    def make() -> Placed[Any, Any]:
        return Placed(choose)

    def guarded(call: Call, guard: "Guard", on_error: "OnError") -> Call:
        """Its stages fail one by one, as if they were written in its place."""
        same = _kind_of_stage(name, guard(flow, on_error), text)
        return replace(call, declaration=call_of(same()).declaration)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"A subroutine pipeline.\n\n{text}"
    prompt = all(node.call.delay is Delay.NONE for node in flow.graph.nodes)
    return builtin(
        name.lower(),
        inputs=inputs,
        outputs=outputs,
        delay=Delay.NONE if prompt else Delay.UNKNOWN,
        inner=lambda: flow,
        guarded=guarded,
        traffic=Traffic("subroutine"),
    )(make)


def check(flow: Flow[Any, Any], may_be_made: Callable[[str], bool] = lambda path: False) -> None:
    """Raise now the `SpecError` that starting `flow` would, unless a missing file may yet come."""
    for node in flow.graph.nodes:
        try:
            node.work()
        except SpecError as error:
            cause = error.__cause__
            if not (isinstance(cause, FileNotFoundError) and may_be_made(cause.filename)):
                raise


def read_flow(scanner: Scanner) -> Flow[Any, Any]:
    """The last operand of a stage: another stage, or a pipeline in parentheses."""
    if not scanner.peek_word().startswith("("):
        return flow_of(scanner.registry.read_stage(scanner))
    scanner.skip_blanks()
    start, text = scanner.position, scanner.rest().rstrip()
    if not text.endswith(")"):
        raise scanner.error("this parenthesis is not closed; write || for | within it", start)
    try:
        registry = scanner.registry
        return pipe(Flow(parse(text[1:-1], registry.read_stage, registry.is_secret), registry))
    except SpecError as error:
        raise scanner.error(error.reason, start + 1 + error.offset) from error.__cause__
    except RecursionError:
        raise scanner.error("stages are nested too deep", 0) from None


def with_output(io: IO[Any, Any], flow: Flow[Any, Any]) -> Flow[Any, Any]:
    """`flow`, for `callpipe`, with its output joined to that of the stage."""
    if flow.graph.ends_in_sink:
        return flow
    return flow.discarding() if io.at_end else flow | connector()


def _streams(graph: Graph, side: str) -> int:
    """How many of the stage's inputs, or outputs, the connectors reach."""
    numbers: set[int] = set()
    for node in graph.nodes:
        for end in node.inputs if side == INPUT else node.outputs:
            if not isinstance(end, Connector):
                continue
            if end.side not in (None, side):
                where = "end" if side == INPUT else "start"
                raise end.error(f"an {end.side} connector goes at the {where} of a pipeline")
            stream = str(end.stream)
            if not re.fullmatch("[0-9]{1,3}", stream):
                raise end.error(f"a subroutine's streams have numbers below {_MAX_STREAMS}")
            if int(stream) in numbers:
                raise end.error(f"another connector already stands for {side} {stream}")
            numbers.add(int(stream))
    return max(numbers, default=-1) + 1
