"""`deal`: each record to one of several outputs."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...extend import (
    IO,
    EndOfFile,
    Place,
    Placed,
    Scanner,
    SpecError,
    Traffic,
    Unfinished,
    Work,
    builtin,
    forward,
)
from ...extend.operands import (
    KeyFunction,
    KeyLike,
    Range,
    RangeLike,
    as_range,
    match_key,
    read_range,
)
from .routing import Stop, listening, read_stop, streams_to_stop

T = TypeVar("T")


def _operands(scanner: Scanner) -> dict[str, Any]:
    form = scanner.keyword("SECONDARY", "KEY", "STREAMid")
    if form is None:
        return read_stop(scanner)
    if form == "secondary":
        option = scanner.keyword("RELEASE", "LATCH")
        return {"secondary": True, "release": option == "release", "latch": option == "latch"}
    where = scanner.require(read_range(scanner), "a range")
    return {"key" if form == "key" else "stream": where, "strip": bool(scanner.keyword("STRIP"))}


def _traffic(*, key: object = None, stream: object = None, **_: object) -> Traffic:
    return Traffic("deal" if key is None and stream is None else "deal_by_data")


@builtin("DEAL", inputs=2, outputs=None, retries=True, operands=_operands, traffic=_traffic)
def deal(
    *,
    stop: Stop = "alleof",
    key: KeyLike | None = None,
    stream: RangeLike | Callable[[Any], int | str] | None = None,
    strip: bool = False,
    secondary: bool = False,
    release: bool = False,
    latch: bool = False,
) -> Placed[T, T]:
    """Give successive records to successive outputs, or each to the output that is named for it.

    An output at end of file is passed over. KEY moves to the next output only when the key
    changes. STREAMID reads the output's number or id from the record. STRIP deletes that range.

    SECONDARY reads the number or id from input 1, one for each record; RELEASE consumes it before
    the write rather than after. With LATCH a choice holds until the next arrives, and is output 0
    at first.

    Syntax:
        DEAL [STOP {ALLEOF, ANYEOF, n}]
        DEAL {KEY, STREAMid} irange [STRIP]
        DEAL SECONDARY [{RELEASE, LATCH}]

    Example:
        (endchar ?) literal a b c| split | d: deal | f: faninany ? d: | xlate upper | f:
        => a
        => B
        => c
    """
    streams_to_stop(stop, 1)
    if secondary + (key is not None) + (stream is not None) > 1:
        raise ValueError("give only one of key, stream and secondary")
    if release + latch > secondary:
        raise ValueError("release and latch each need secondary, and exclude one another")
    if stop != "alleof" and (secondary or stream is not None):
        raise ValueError("stop is only for dealing in turn")
    shorten = _remover(stream if key is None else key) if strip else None
    key_of = None if key is None else match_key(key)
    name_of = None if stream is None else match_key(stream)

    def choose(place: Place) -> Work[T, T]:
        if secondary and not latch:
            return lambda io: _on_request(io, release=release)
        if secondary:
            return _latched
        if any(place.inputs[1:]):
            raise SpecError("deal: input 1 is connected, but only DEAL SECONDARY reads it")
        if name_of is not None:
            return lambda io: _as_named(io, name_of, shorten)
        return lambda io: _in_turn(io, stop, key_of, shorten)

    return Placed(choose)


def _remover(part: object) -> Callable[[str], str]:
    if not isinstance(part, Range | str):
        raise ValueError("strip needs key or stream to be one range")
    span = as_range(part).span()

    def remove(record: str) -> str:
        start, stop = span(record)
        return record[:start] + record[stop:]

    return remove


async def _in_turn(
    io: IO[Any, Any], stop: Stop, key_of: KeyFunction | None, shorten: KeyFunction | None
) -> None:
    remaining = list(range(io.streams))
    enough = io.streams - streams_to_stop(stop, io.streams)
    turn, previous = -1, object()

    def route(record: Any) -> tuple[Any, tuple[int]]:
        nonlocal turn, previous
        if key_of is None:
            turn = (turn + 1) % len(remaining)
        elif (key := key_of(record)) != previous:
            turn, previous = (turn + 1) % len(remaining), key
        return record if shorten is None else shorten(record), (remaining[turn],)

    def pass_over(stream: int) -> tuple[int] | None:
        nonlocal turn
        remaining.remove(stream)
        if len(remaining) <= enough:
            return None
        turn %= len(remaining)
        return (remaining[turn],)

    await forward(io, route, pass_over)


async def _as_named(io: IO[Any, Any], name_of: KeyFunction, shorten: KeyFunction | None) -> None:
    wired = list(map(io.connected, range(io.streams)))
    async for record in io:
        stream = _stream(io, name_of(record))
        if not await _dealt(io, shorten(record) if shorten else record, stream) and wired[stream]:
            io.fail(Unfinished(f'the stage on output {stream} of "deal" had ended'))


async def _latched(io: IO[Any, Any]) -> None:
    choice = 0

    def latch(request: int | str) -> None:
        nonlocal choice
        choice = _stream(io, request)

    with listening(io, 1, "deal secondary latch", latch):
        await _as_named(io, lambda record: choice, None)


def _stream(io: IO[Any, Any], name: int | str) -> int:
    return io.stream(name.strip() if isinstance(name, str) else name)


async def _dealt(io: IO[T, T], record: T, stream: int) -> bool:
    if not io.connected(stream):
        return False
    try:
        await io.output(record, stream)
    except EndOfFile:
        return False
    return True


async def _on_request(io: IO[Any, Any], *, release: bool) -> None:
    # The record first: its end of file must be seen even while no process asks for work.
    async for record in io:
        dealt = False
        while not dealt:
            request = await (io.read(1) if release else io.peek(1))
            stream = request if type(request) is int else _stream(io, request)
            dealt = await _dealt(io, record, stream)
            if not release:
                io.consume(1)
