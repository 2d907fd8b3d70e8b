"""Stages that bring sorted streams together by key."""

from collections.abc import Sequence
from heapq import heapify, heappop, heapreplace
from typing import Any, Literal, TypeVar

from ...extend import IO, EndOfFile, Place, Placed, Scanner, Traffic, Work, builtin
from ...extend.operands import (
    KeyFunction,
    RangeLike,
    RangeReader,
    SortKeyLike,
    as_sort_keys,
    order_key,
    read_comparison,
    read_order,
)
from ..text.two_outputs import Outputs
from .routing import stream_number

T = TypeVar("T")

_ENDED: Any = object()


@builtin("MERGE", inputs=None, operands=read_order, traffic=Traffic("merge"))
def merge(
    key: SortKeyLike | Sequence[SortKeyLike] | None = None,
    *,
    descending: bool = False,
    pad: str | None = None,
    anycase: bool = False,
) -> Work[T, T]:
    """Interleave sorted inputs, so that the output is sorted. The lowest stream wins a tie.

    Syntax:
        MERGE [padding] [case] [{Ascending, Descending}]
        MERGE [padding] [case] {irange [{Ascending, Descending}] [padding]}...

    Example:
        (endchar ?) literal a c| split | m: merge ? literal b d| split | m:
        => a
        => b
        => c
        => d
    """
    key_of = order_key(as_sort_keys(key, descending=descending, pad=pad), anycase=anycase)

    async def run(io: IO[T, T]) -> None:
        heads = []
        for stream in range(io.streams):
            if (record := await _next(io, stream)) is not _ENDED:
                heads.append((key_of(record), stream, record))
        heapify(heads)
        while heads:
            _, stream, record = heads[0]
            await io.output(record, holds=io.hold(stream))
            io.consume(stream)
            try:
                record = await io.peek(stream)
            except EndOfFile:
                heappop(heads)
            else:
                heapreplace(heads, (key_of(record), stream, record))

    return run


async def _next(io: IO[Any, Any], stream: int) -> Any:
    try:
        return await io.peek(stream)
    except EndOfFile:
        return _ENDED


def read_two_keys(scanner: Scanner, first: str, second: str) -> dict[str, Any]:
    """`[irange [irange]]`, as the arguments with these names."""
    reader = RangeReader(scanner)
    return {first: reader.one(), second: reader.one()}


def read_roles(scanner: Scanner, *masters: str) -> str:
    """DETAIL and one of `masters`, either or both and in either order, in lower case."""
    before = scanner.keyword("DETAILs")
    master = scanner.keyword(*masters)
    after = None if before else scanner.keyword("DETAILs")
    return " ".join(word.removesuffix("s") for word in (before, master, after) if word)


def _collate_operands(scanner: Scanner) -> dict[str, Any]:
    stop = scanner.keyword("STOP") and scanner.require(
        scanner.keyword("ANYEOF", "ALLEOF"), "ANYEOF or ALLEOF"
    )
    return {
        "stop": stop or "alleof",
        **read_comparison(scanner),
        **read_two_keys(scanner, "key", "detail_key"),
        "write": read_roles(scanner, "MASTERs") or "master detail",
    }


@builtin("COLLATE", inputs=2, outputs=3, operands=_collate_operands, traffic=Traffic("collate"))
def collate(
    key: RangeLike | KeyFunction | None = None,
    detail_key: RangeLike | KeyFunction | None = None,
    *,
    write: Literal["master detail", "master", "detail", "detail master"] = "master detail",
    stop: Literal["alleof", "anyeof"] = "alleof",
    pad: str | None = None,
    anycase: bool = False,
) -> Placed[T, T]:
    """Match the masters on input 0 with the details on input 1. Both must ascend by key.

    Output 0 gets each matched master, once, and its details, as the keywords choose and order
    them. Output 1 gets masters without details, and output 2 details without a master. The first
    range is the master's key; the second is the detail's, if that differs.

    Syntax:
        COLLATE [STOP ANYEOF] [padding] [case] [irange [irange]]
                [{MASTER DETAIL, MASTER, DETAIL, DETAIL MASTER}]

    Example:
        (endchar ?) literal a:ant b:bee| split | c: collate 1 ? literal b1 b2 c1| split | c:
        => b:bee
        => b1
        => b2
    """
    if write not in ("master detail", "master", "detail", "detail master"):
        raise ValueError(f'write must be "master", "detail" or both, not {write!r}')
    if stop not in ("alleof", "anyeof"):
        raise ValueError(f'stop must be "alleof" or "anyeof", not {stop!r}')
    of_master, of_detail = (
        order_key(as_sort_keys(by, pad=pad), anycase=anycase) for by in (key, detail_key or key)
    )
    master_first, master_last = write.startswith("master"), write == "detail master"
    details_too, hasty = "detail" in write, stop == "anyeof"

    async def run(io: IO[T, T]) -> None:
        outputs = Outputs(io, 3)

        async def send(record: T, source: int, stream: int) -> None:
            if outputs.wired[stream]:
                await outputs.write(record, stream, io.hold(source))

        async def next_detail() -> tuple[Any, Any]:
            detail = await _next(io, 1)
            return detail, None if detail is _ENDED else of_detail(detail)

        master = await _next(io, 0)
        if hasty and master is _ENDED:
            return
        detail, detail_value = await next_detail()
        while master is not _ENDED:
            value, matched = of_master(master), False
            while detail is not _ENDED and not value < detail_value:
                if detail_value < value:
                    await send(detail, 1, 2)
                else:
                    if master_first and not matched:
                        await send(master, 0, 0)
                    matched = True
                    if details_too:
                        await send(detail, 1, 0)
                io.consume(1)
                detail, detail_value = await next_detail()
            if hasty and detail is _ENDED and not matched:
                return
            if master_last or not matched:
                await send(master, 0, 0 if matched else 1)
            io.consume(0)
            if hasty and detail is _ENDED:
                return
            master = await _next(io, 0)
        if not hasty:
            async for detail in io.records(1):
                await send(detail, 1, 2)

    def choose(place: Place) -> Work[T, T]:
        stream_number(1, place)
        return run

    return Placed(choose)
