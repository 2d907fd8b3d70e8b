"""Stages that select records by their place in the stream."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import chain, repeat
from sys import maxsize
from typing import Any, TypeVar

from ...extend import (
    IO,
    Delay,
    Hold,
    Place,
    Placed,
    Scanner,
    Select,
    Traffic,
    Work,
    builtin,
    inline,
)
from ...extend.operands import check_number, read_count
from .two_outputs import LateSelection, Leading, Outputs, Reject, Verdicts, pass_the_rest

T = TypeVar("T")


def _operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "last": scanner.keyword("FIRST", "LAST") == "last",
        "count": read_count(scanner, 1),
        "characters": bool(scanner.keyword("BYTES")),
    }


def _delay(count: int | None = 1, *, last: bool = False, characters: bool = False) -> Delay:
    return Delay.SOME if last and count else Delay.NONE


def _traffic(stream: int, count: int | None = 1, *, last: bool = False, **_: bool) -> Traffic:
    """The counted records go to `stream`."""
    if count is None:
        return Traffic("switch", first=1 - stream, count=0)
    if count and last:
        return Traffic("switch_late", first=1 - stream)
    return Traffic("switch", first=stream, count=count)


@builtin(
    "TAKE",
    selects=True,
    positional=True,
    outputs=2,
    operands=_operands,
    delay=_delay,
    traffic=partial(_traffic, 0),
)
def take(count: int | None = 1, *, last: bool = False, characters: bool = False) -> Work[T, T]:
    """Select the first or the last records; `*`, or None, is all of them.

    FIRST ends as soon as it has enough, unless output 1 takes the rest. LAST severs output 1 before
    it writes its selection. BYTES counts characters, and cuts the record on the boundary in two.

    Syntax:
        TAKE [{FIRST, LAST}] [{1, n, *}] [BYTES]

    Example:
        literal fig lime plum| split | take 2
        => fig
        => lime
    """
    return _dividing(count, last, characters, stream=0)


@builtin(
    "DROP",
    selects=True,
    positional=True,
    outputs=2,
    operands=_operands,
    delay=_delay,
    traffic=partial(_traffic, 1),
)
def drop(count: int | None = 1, *, last: bool = False, characters: bool = False) -> Work[T, T]:
    """Select the records that `take` would not.

    Syntax:
        DROP [{FIRST, LAST}] [{1, n, *}] [BYTES]

    Example:
        literal fig lime plum| split | drop last 2
        => fig
    """
    return _dividing(count, last, characters, stream=1)


def _dividing(count: int | None, last: bool, characters: bool, stream: int) -> Work[Any, Any]:
    """Send the counted records to `stream`, and the rest to the other output."""
    if count is None:
        return _all_to(stream)
    check_number(count, "the count", most=maxsize)
    if last and not count:
        return _all_to(1 - stream)
    if characters:
        divide = _last_characters if last else _first_characters
        return lambda io: divide(io, count, stream)
    if last:
        return LateSelection(lambda reject: _last_records(count, stream, reject), 1 - stream)

    async def first_records(io: IO[T, T]) -> None:
        outputs = Outputs(io)
        for _ in range(count):
            await outputs.write(await io.peek(), stream)
            io.consume()
        pass_the_rest(io, 1 - stream)

    def choose(place: Place) -> Work[Any, Any]:
        if not count or any(place.outputs[1:]):
            return first_records
        if stream == 0:
            is_last = inline("next({earlier}, True)", earlier=repeat(False, count - 1))
            return Leading(is_last, True, first_records)
        return Select(inline("next({dropped}, True)", dropped=repeat(False, count)))

    return Placed(choose)


def _all_to(stream: int) -> Placed[Any, Any]:
    async def short(io: IO[T, T]) -> None:
        pass_the_rest(io, stream)

    fused: Select[Any] = Select(inline("{selected}", selected=stream == 0))
    return Placed(lambda place: short if any(place.outputs[1:]) else fused)


def _last_records(count: int, stream: int, reject: Reject) -> Verdicts[Any]:
    queue: deque[Any] = deque()
    oldest = "({pop}(),)" if stream else "{reject}({pop}())"
    add = inline(
        "() if {append}({record}) or len({queue}) <= {count} else " + oldest,
        append=queue.append,
        pop=queue.popleft,
        queue=queue,
        count=count,
        reject=reject,
    )

    def finish() -> Iterable[Any]:
        return chain.from_iterable(map(reject, queue)) if stream else queue

    return add, finish


async def _first_characters(io: IO[str, str], count: int, stream: int) -> None:
    outputs = Outputs(io)
    while count > 0:
        record = await io.peek()
        await outputs.write(record[:count], stream)
        if len(record) > count:
            outputs.sever(stream)
            await outputs.write(record[count:], 1 - stream)
        count -= len(record)
        io.consume()
    pass_the_rest(io, 1 - stream)


async def _last_characters(io: IO[str, str], count: int, stream: int) -> None:
    outputs = Outputs(io)
    # Two holds each, because any record may turn out to be the one that is cut in two.
    queue: deque[tuple[str, Hold, Hold]] = deque()
    excess = -count
    async for record in io:
        queue.append((record, io.hold(), io.hold()))
        excess += len(record)
        while excess >= len(queue[0][0]):
            record, hold, spare = queue.popleft()
            spare.release()
            excess -= len(record)
            await outputs.write(record, 1 - stream, hold)
    if excess > 0:
        record, hold, spare = queue[0]
        queue[0] = record[excess:], hold, spare
        await outputs.write(record[:excess], 1 - stream, spare)
    outputs.sever(1 - stream)
    for record, hold, spare in queue:
        spare.release()
        await outputs.write(record, stream, hold)
