"""Stages that gather records into lists."""

from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from math import inf
from typing import Any, Unpack, overload

from typing_extensions import TypeVar

from ...extend import (
    IO,
    Flow,
    Flush,
    Gathered,
    Regroup,
    Work,
    builtin,
    check_count,
    check_seconds,
    named,
)
from ...extend.calls import BatchCalls, Caller, CallSettings, Options
from ...extend.flows import AnyBatches, Batches
from ...extend.functions import listed_if_ordered
from .functions import name_of
from .per_key import MAX_KEYS, SHORTEST_WAIT, batch_by_key, batch_delay

A = TypeVar("A", bound=Any, default=Any)
B = TypeVar("B", default=Any)


@overload
def batch(size: int, within: float | None = None, *, key: None = None) -> AnyBatches: ...
@overload
def batch(
    size: int,
    within: float | None = None,
    *,
    key: Callable[[A], Hashable],
    max_keys: int = MAX_KEYS,
) -> Batches[A]: ...
def batch(
    size: int,
    within: float | None = None,
    *,
    key: Callable[[Any], Hashable] | None = None,
    max_keys: int = MAX_KEYS,
) -> Flow[Any, list[Any]]:
    """Write lists of `size` records, and a shorter one at end of file.

    With `within`, a list goes out as it is that many seconds after its first record came. With
    `key`, a plain function, each key has lists of its own; when more than `max_keys` lists are
    being filled, the oldest goes out early.
    """
    _check(size, within)
    if key is not None:
        return batch_by_key(size, within, key, max_keys)
    return named(_batch(size, within), f"batch({size})")


@overload
def map_batch(
    function: Callable[[list[A]], Awaitable[Iterable[B | Exception]]],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[A, B]: ...
@overload
def map_batch(
    function: Callable[[list[A]], Iterable[B | Exception] | AsyncIterable[B | Exception]],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[A, B]: ...
@overload
def map_batch(
    function: Callable[[Any, list[A]], Awaitable[Iterable[B | Exception]]],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[A, B]: ...
@overload
def map_batch(
    function: Callable[[Any, list[A]], Iterable[B | Exception] | AsyncIterable[B | Exception]],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[A, B]: ...
@overload
def map_batch(
    function: Callable[[list[A]], Awaitable[None] | None] | Callable[[Any, list[A]], object],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[A, Any]: ...
def map_batch(
    function: Callable[..., Any],
    size: int,
    within: float | None = None,
    *,
    bisect: bool = False,
    **options: Unpack[Options],
) -> Flow[Any, Any]:
    """Call `function` on each list that `batch` would write, and write its results one by one.

    It returns a result for each record, in order, and result i carries the receipts of record i
    alone. An exception in place of a result fails that record; one that is raised fails them all.
    A function that returns None gives each record that result.

    The options are those of `map`, and apply to the whole call; a retry is given only the records
    that failed. With `bisect`, a batch whose call raises is halved, again and again, until only the
    bad records fail. The function must then leave nothing behind when it raises.
    """
    _check(size, within)
    name = f"map_batch({name_of(function)})"
    settings = CallSettings.of(name, function, options).gathering(listed_if_ordered)
    return named(_map_batch(settings, size, within, bisect), name)


def _check(size: int, within: float | None) -> None:
    check_count("the size of a batch", size)
    if within is not None:
        check_seconds("within", within)


@builtin(
    "batch",
    delay=lambda size, within: batch_delay(within),
    batches=True,
    flushes=True,
    in_specs=False,
)
def _batch(size: int, within: float | None) -> Work[Any, list[Any]]:
    if within is None:
        return _Batches(size)
    return lambda io: _write_timed_batches(io, size, max(within, SHORTEST_WAIT))


class _Batches(Regroup[Any, list[Any]]):
    def __init__(self, size: int) -> None:
        records: list[Any] = []

        def add(record: Any) -> Iterable[list[Any]]:
            records.append(record)
            return flush() if len(records) == size else ()

        def flush() -> Iterable[list[Any]]:
            nonlocal records
            full, records = records, []
            return (full,) if full else ()

        super().__init__(add, flush, lambda: records)

    async def route(self, io: IO[Any, list[Any]]) -> None:
        while True:
            try:
                return await super().route(io)
            except Flush:
                batches = self.finish()
            for records in batches:
                await io.output(records)
            io.release()


async def _write_timed_batches(io: IO[Any, list[Any]], size: int, within: float) -> None:
    while await (batch := Gathered(io)).fill(1):
        await batch.fill(size, io.now() + within)
        await io.output(batch.records, holds=batch.hold())


@builtin(
    "map_batch",
    delay=lambda settings, size, within, *_: batch_delay(within),
    needs=CallSettings.needs,
    flushes=True,
    discards_output=True,
    in_specs=False,
)
async def _map_batch(
    io: IO[Any, Any], settings: CallSettings, size: int, within: float | None, bisect: bool
) -> None:
    wait = inf if within is None else max(within, SHORTEST_WAIT)
    async with Caller(io, settings).opened() as caller:
        await BatchCalls(caller, size, wait, bisect=bisect).run()
