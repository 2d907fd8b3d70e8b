"""Stages that spread records over several streams, or bring them together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from ...extend import (
    IO,
    EndOfFile,
    Flow,
    Place,
    Placed,
    Scanner,
    Sink,
    SpecError,
    StreamState,
    Traffic,
    Work,
    builtin,
    forward,
    named,
)
from ...extend.flows import Connector

T = TypeVar("T")

Stop = Literal["alleof", "anyeof"] | int


def read_stop(scanner: Scanner) -> dict[str, Any]:
    """The operand `STOP {ALLEOF, ANYEOF, n}`, if it comes next."""
    if not scanner.keyword("STOP"):
        return {}
    stop = scanner.keyword("ALLEOF", "ANYEOF") or scanner.integer()
    return {"stop": scanner.require(stop, "ALLEOF, ANYEOF or a number")}


def streams_to_stop(stop: Stop, streams: int) -> int:
    """How many of `streams` must be at end of file for the stage to end."""
    if stop in ("alleof", "anyeof"):
        return 1 if stop == "anyeof" else streams
    if not isinstance(stop, int) or stop < 1:
        raise SpecError(f"STOP takes ALLEOF, ANYEOF or a number from 1, not {stop!r}")
    return min(stop, streams)


def stream_number(name: int | str, place: Place) -> int:
    number = int(name) if isinstance(name, int) or name.isdecimal() else place.stream_ids.get(name)
    if number is None or not 0 <= number < place.streams:
        raise SpecError(
            f"stream {name} is not defined: each further use of a stage's label adds one"
        )
    return number


def connector(stream: int = 0, side: str | None = None) -> Flow[Any, Any]:
    """A stream of the calling stage: by default an input at the start, and an output at the end."""
    return Flow(((Connector(side, stream),),))


@builtin("listen", effects=True, in_specs=False)
def _listener(function: Callable[[Any], object]) -> Sink[Any]:
    return Sink(function)


@contextmanager
def listening(
    io: IO[Any, Any], stream: int, name: str, function: Callable[[Any], object]
) -> Iterator[None]:
    """In this block, each record on an input goes to `function`, whatever the stage waits for."""
    if io.input_state(stream) in (StreamState.UNDEFINED, StreamState.UNCONNECTED):
        yield
        return
    pipeline = io.addpipe(connector(stream) | named(_listener(function), name))
    try:
        yield
    finally:
        for stage in pipeline.all_stages():
            stage.finish()


@builtin("FANOUT", selects=True, outputs=None, operands=read_stop, traffic=Traffic("each"))
def fanout(stop: Stop = "alleof") -> Work[T, T]:
    """Write each record to every output in turn, then consume it.

    Syntax:
        FANOUT [STOP {ALLEOF, ANYEOF, n}]

    Example:
        (endchar ?) literal fig| o: fanout | f: faninany ? o: | xlate upper | f:
        => fig
        => FIG
    """
    streams_to_stop(stop, 1)

    async def run(io: IO[T, T]) -> None:
        remaining = list(range(io.streams))
        enough = io.streams - streams_to_stop(stop, io.streams)

        def lose(stream: int) -> tuple[()] | None:
            remaining.remove(stream)
            return () if len(remaining) > enough else None

        await forward(io, lambda record: (record, remaining), lose)

    return run


@builtin("FANOUTWO", outputs=2, traffic=Traffic("each"))
async def fanoutwo(io: IO[T, T]) -> None:
    """Write each record to output 0 and then to output 1. Only the loss of output 0 ends it.

    Example:
        (endchar ?) literal a b| split | o: fanoutwo | f: faninany ? o: | take 1 | f:
        => a
        => a
        => b
    """
    copying = io.connected(1)
    async for record in io:
        await io.output(record)
        if copying:
            try:
                await io.output(record, 1)
            except EndOfFile:
                copying = False


def _fanin_operands(scanner: Scanner) -> dict[str, Any]:
    return {"streams": tuple(iter(scanner.word, None))}


@builtin(
    "FANIN",
    inputs=None,
    operands=_fanin_operands,
    traffic=lambda streams=(): Traffic("drain", order=tuple(streams)),
)
def fanin(streams: tuple[int | str, ...] = ()) -> Placed[T, T]:
    """Pass all of one input, then all of the next: in order of number, or as listed.

    Syntax:
        FANIN [stream...]

    Example:
        (endchar ?) literal pear| f: fanin 1 0 ? literal fig| f:
        => fig
        => pear
    """

    def choose(place: Place) -> Work[T, T]:
        order = [stream_number(name, place) for name in streams] or range(place.streams)

        async def run(io: IO[T, T]) -> None:
            for stream in order:
                async for record in io.records(stream):
                    await io.output(record)

        return run

    return Placed(choose)


@builtin(
    "FANINANY",
    inputs=None,
    merges=True,
    operands=lambda scanner: {"strict": bool(scanner.keyword("STRICT"))},
    traffic=Traffic("any"),
)
async def faninany(io: IO[T, T], strict: bool = False) -> None:
    """Pass a record from whichever input has one. With STRICT, the lowest stream wins a tie.

    Syntax:
        FANINANY [STRICT]

    Example:
        (endchar ?) literal a b| split | l: locate /a/ | xlate upper | f: faninany ? l: | f:
        => A
        => b
    """
    if not strict:
        return await forward(io, lambda record: (record, (0,)), lambda _: None, merges=True)
    while True:
        stream = await io.any_input()
        waiting = (n for n in range(stream) if io.input_state(n) is StreamState.WAITING)
        stream = next(waiting, stream)
        await io.output(await io.peek(stream), 0)
        io.consume(stream)


@builtin("GATHER", inputs=None, operands=read_stop, traffic=Traffic("gather"))
def gather(stop: Stop = "alleof") -> Work[T, T]:
    """Pass one record from each input in turn, waiting for each: the inverse of `deal`.

    Inputs at end of file are passed over, until STOP says that enough have ended.

    Syntax:
        GATHER [STOP {ALLEOF, ANYEOF, n}]

    Example:
        (endchar ?) literal a b| split | g: gather ? literal 1 2| split | g:
        => a
        => 1
        => b
        => 2
    """
    streams_to_stop(stop, 1)

    async def run(io: IO[T, T]) -> None:
        remaining = list(range(io.streams))
        enough = io.streams - streams_to_stop(stop, io.streams)
        while True:
            for stream in remaining:
                try:
                    record = await io.peek(stream)
                except EndOfFile:
                    remaining = [other for other in remaining if other != stream]
                    if len(remaining) <= enough:
                        return
                else:
                    await io.output(record)
                    io.consume(stream)

    return run
