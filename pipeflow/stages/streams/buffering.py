"""Stages that give a pipeline slack."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    Expand,
    Fold,
    Hold,
    Placed,
    Scanner,
    Traffic,
    Work,
    builtin,
    inline,
)
from ...extend.operands import check_number, read_string

T = TypeVar("T")

ELASTIC_LIMIT: Final = 1_000_000

_KEEP: Final = inline("{total}.append({record}) or {total}")


@builtin("COPY", selects=True, delay=Delay.MAYBE_ONE, traffic=Traffic("copy"))
async def copy(io: IO[T, T]) -> None:
    """Consume each record before writing it, which gives one record of slack.

    Example:
        literal pear| copy
        => pear
    """
    while True:
        await io.output(await io.read())


def _buffer_operands(scanner: Scanner) -> dict[str, Any]:
    copies = scanner.integer()
    return {} if copies is None else {"copies": copies, "between": read_string(scanner) or ""}


@builtin(
    "BUFFER",
    selects=True,
    delay=lambda copies=None, between="": Delay.ALL if copies is None else Delay.SOME,
    operands=_buffer_operands,
    traffic=Traffic("straight"),
)
def buffer(copies: int | None = None, between: str = "") -> Work[T, T]:
    """Keep every record until end of file, then write them all.

    With a number, each null record ends a batch. The batch is written that many times, with the
    string as a record between the copies, and the null record follows.

    Syntax:
        BUFFER [n [dstring]]

    Example:
        literal fig| buffer 2 /--/
        => fig
        => --
        => fig
    """
    if copies is None:
        return _Buffer([], _KEEP, iter)
    check_number(copies, "the number of copies", 1)
    return lambda io: _batches(io, copies, between)


class _Buffer(Fold[T, T]):
    """A fold where it is fused, which is only where there are no receipts to keep apart."""

    async def route(self, io: IO[T, T]) -> None:
        await _batches(io, None, "")


async def _batches(io: IO[Any, Any], copies: int | None, between: str) -> None:
    batch: list[Any] = []
    holds: list[Hold] = []

    async def write_batch() -> None:
        for _ in range((copies or 1) - 1):
            for record, hold in zip(batch, holds, strict=True):
                await io.output(record, holds=hold.lend())
            await io.output(between, holds=())
        for record, hold in zip(batch, holds, strict=True):
            await io.output(record, holds=hold)
        batch.clear()
        holds.clear()

    async for record in io:
        if copies is not None and record in ("", b""):
            await write_batch()
            await io.output(record)
        else:
            batch.append(record)
            holds.append(io.hold())
    await write_batch()


@dataclass(frozen=True, repr=False)
class Stored:
    """The one record that `instore` writes."""

    records: list[Any]

    def __repr__(self) -> str:
        return f"<{len(self.records)} stored records>"


@builtin(
    "INSTORE",
    delay=Delay.ALL,
    operands=lambda scanner: {"reverse": bool(scanner.keyword("REVERSE"))},
)
def instore(*, reverse: bool = False) -> Fold[Any, Stored]:
    """Read to end of file, and write one record that stands for them all, for `outstore`.

    Syntax:
        INSTORE [REVERSE]

    Example:
        literal fig lime| split | instore reverse | outstore
        => lime
        => fig
    """
    return Fold([], _KEEP, lambda records: [Stored(records[::-1] if reverse else records)])


@builtin("OUTSTORE")
def outstore() -> Expand[Stored, Any]:
    """Write the records that each record from `instore` stands for.

    Example:
        literal fig| instore | duplicate | outstore
        => fig
        => fig
    """

    def records(stored: Stored) -> Iterable[Any]:
        if not isinstance(stored, Stored):
            raise TypeError("this record did not come from instore")
        return stored.records

    return Expand(records)


def _elastic_operands(scanner: Scanner) -> dict[str, Any]:
    if scanner.keyword("LIMIT"):
        return {"limit": scanner.require(scanner.integer(), "a number of records")}
    return {}


@builtin(
    "ELASTIC",
    selects=True,
    delay=Delay.MAYBE_ANY,
    inputs=2,
    operands=_elastic_operands,
    traffic=Traffic("elastic"),
)
def elastic(limit: int = ELASTIC_LIMIT) -> Placed[T, T]:
    """Read whenever a record is offered, and write whenever one is wanted.

    With input 1 defined, first pass all of input 0, then queue input 1: that closes a feedback
    loop. Once `limit` records are queued, it reads no more until one has gone.

    Syntax:
        ELASTIC [LIMIT n]

    Example:
        literal pear| elastic
        => pear
    """
    if limit < 1:
        raise ValueError("the limit must be at least 1")

    async def with_feedback(io: IO[T, T]) -> None:
        queue: deque[tuple[T, Hold]] = deque()
        # What comes back while input 0 is passed must be taken too, or the loop would stall.
        async for record in io:
            io.offer(record, holds=io.hold(0))
            feedback: int | None = 1
            while True:
                readable, writable = await io.either(feedback if len(queue) < limit else None)
                if writable:
                    break
                if readable and not await _take_into(queue, io, 1):
                    feedback = None
        io.put_down()
        await _stretch(io, queue, limit, 1)

    def choose(streams: int) -> Work[T, T]:
        return with_feedback if streams > 1 else lambda io: _stretch(io, deque(), limit, 0)

    return Placed(lambda place: choose(place.streams))


async def _stretch(io: IO[T, T], queue: deque[tuple[T, Hold]], limit: int, stream: int) -> None:
    while True:
        if not queue:
            record = await io.read(stream)
            if io.can_offer():
                io.offer(record)
                continue
            queue.append((record, io.hold(stream)))
        readable, writable = await io.either(stream if len(queue) < limit else None)
        if readable and not await _take_into(queue, io, stream):
            break
        if writable or io.can_offer():
            record, hold = queue.popleft()
            io.offer(record, holds=hold)
    while queue:
        record, hold = queue.popleft()
        await io.output(record, holds=hold)


async def _take_into(queue: deque[tuple[T, Hold]], io: IO[T, T], stream: int) -> bool:
    try:
        queue.append((await io.read(stream), io.hold(stream)))
    except EndOfFile:
        return False
    return True
