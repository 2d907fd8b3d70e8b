"""Stages in which records on one stream decide when those on another may pass."""

from typing import Any, TypeVar

from ...extend import IO, NO_HOLD, Delay, EndOfFile, StreamState, Traffic, builtin
from ..text.two_outputs import Outputs
from .routing import connector

T = TypeVar("T")

_NOTHING: Any = object()


@builtin("SYNChronise", "SYNCHRONIZE", inputs=None, outputs=None, traffic=Traffic("synchronise"))
async def synchronise(io: IO[T, T]) -> None:
    """Wait until every input has a record, and write each to the output of the same number.

    Only then are they consumed. End of file on any stream ends the stage.

    Example:
        (endchar ?) literal a b c| split | s: synchronise ? literal 1 2| split | s: | hole
        => a
        => b
    """
    streams = range(io.streams)
    while True:
        records = []
        for stream in streams:
            records.append(await io.peek(stream))
        for stream in streams:
            await io.output(records[stream], stream, holds=io.hold(stream))
        for stream in streams:
            io.consume(stream)


class _Gate:
    def __init__(self, io: IO[Any, Any], strict: bool) -> None:
        self.io = io
        self.strict = strict
        self.closed = False
        self.lanes = io.streams - 1
        self.idle: set[IO[Any, Any]] = set()


# A stage for each stream, so that one stream's end of file, or slow reader, is its own affair.
@builtin("gate", in_specs=False)
async def _lane(io: IO[T, T], gate: _Gate) -> None:
    try:
        while not gate.closed:
            gate.idle.add(io)
            record = await io.peek()
            gate.idle.discard(io)
            if gate.strict and gate.io.input_state(0) is StreamState.WAITING:
                return
            await io.output(record)
            io.consume()
    except EndOfFile:
        gate.idle.discard(io)
        gate.lanes -= 1
        if not gate.lanes:
            gate.io.sever_input(0)


@builtin(
    "GATE",
    inputs=None,
    outputs=None,
    effects=True,
    operands=lambda scanner: {"strict": bool(scanner.keyword("STRICT"))},
    traffic=Traffic("gate"),
)
async def gate(io: IO[T, T], strict: bool = False) -> None:
    """Pass input n to output n, for each n from 1, until a record arrives on input 0.

    End of file on input 0 does not close the gate. The stage ends when all the other streams have.
    STRICT looks at input 0 again before each write.

    Syntax:
        GATE [STRICT]

    Example:
        (endchar ?) f: fanin 1 ? literal a b stop c| split | l: find stop| g: gate ? l: | g: | f:
        => a
        => b
    """
    state = _Gate(io, strict)
    for stream in range(1, io.streams):
        io.addpipe(connector(stream) | _lane(state) | connector(stream))
    await io.peek()
    state.closed = True
    for lane in state.idle:
        lane.sever_input()
    # Only now: the signal's producer may have more records for the other streams.
    io.delivered()
    io.consume()


@builtin("DAM", inputs=None, outputs=None, traffic=Traffic("dam"))
async def dam(io: IO[T, T]) -> None:
    """Read nothing until a record arrives on input 0, then join each input to its output.

    That record goes along. If input 0 ends first, nothing passes.

    Example:
        (endchar ?) literal go| d: dam | f: fanin ? literal held| d: | f:
        => go
        => held
    """
    await io.peek()
    if not io.connected():
        io.delivered()
        io.consume()
    for stream in range(io.streams):
        io.short(stream)


@builtin("PREDSELect", inputs=3, outputs=2, delay=Delay.ONE, traffic=Traffic("juxtapose"))
async def predselect(io: IO[Any, Any]) -> None:
    """Let a test that destroys its record route an intact copy.

    Each record from input 0 is stored. Any record on input 1 then sends it to output 0, and any on
    input 2 to output 1. One that gets no signal is dropped or, if input 2 is not defined, goes to
    output 1.

    Example:
        (endchar ?) literal box fig| split | o: fanout | p: predselect ? o: | reverse | find x| p:
        => box
    """
    stored, hold = _NOTHING, NO_HOLD
    outputs = Outputs(io)

    async def send(stream: int | None) -> None:
        nonlocal stored
        if stored is not _NOTHING and stream is not None:
            await outputs.write(stored, stream, hold)
        hold.release()
        stored = _NOTHING

    unsignalled = None if io.streams > 2 else 1
    while True:
        try:
            stream = await io.any_input()
        except EndOfFile:
            return await send(unsignalled)
        # In a tie, a signal is for the stored record; if there is none, for the one that waits.
        for preferred in (0,) if stored is _NOTHING else (2, 1):
            if io.input_state(preferred) is StreamState.WAITING:
                stream = preferred
        record = await io.peek(stream)
        await send(stream - 1 if stream else unsignalled)
        if stream == 0:
            stored, hold = record, io.hold(0)
        io.consume(stream)
