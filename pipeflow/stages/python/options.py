"""`map`, `filter` and `flat_map` when they have options."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Final

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    ExpandInParts,
    Flow,
    Hold,
    Map,
    Place,
    Placed,
    Select,
    Traits,
    Work,
    builtin,
)
from ...extend.calls import (
    Caller,
    CallSettings,
    Options,
    ReadingAhead,
    StreamingAhead,
    Write,
    filling,
    write_each,
)
from ...extend.flows import Call
from ...extend.functions import ItemReader, listed

_TRAITS: Final[Traits] = {
    "delay": lambda settings, *_: Delay.MAYBE_ANY if settings.executor else Delay.NONE,
    "needs": CallSettings.needs,
    "stateless": True,
    "discards_output": True,
    "in_specs": False,
}


def with_options(
    kind: str, name: str, function: Callable[..., Any], options: Options
) -> Flow[Any, Any]:
    settings = CallSettings.of(name, function, options)
    if kind == "map":
        return _map(settings, settings.executor is not None)
    if kind == "filter":
        return _filter(settings)
    # What an attempt has written cannot be taken back, nor can a thread's clock be stopped.
    is_whole = any([settings.retry, settings.fallback, settings.max_failures])
    gathers = is_whole or settings.executor == "process"
    if gathers or (settings.executor and settings.timeout):
        return _flat_map(settings.gathering(listed), True)
    if settings.executor:
        settings = replace(settings, function=partial(filling, function))
    return _flat_map(settings, False)


def _calling(settings: CallSettings, write: Write) -> Callable[[IO[Any, Any]], Awaitable[None]]:
    """The work of a stage that has an executor."""

    async def run(io: IO[Any, Any]) -> None:
        async with Caller(io, settings).opened() as caller:
            await ReadingAhead(caller, write).run()

    return run


def _opener(settings: CallSettings, place: Place) -> Callable[[IO[Any, Any]], Any]:
    return lambda io: Caller(io, settings, place.node).as_step()


def _without_reading_ahead(call: Call) -> Call:
    """In a pool, the wait for an async call in a child can be a step like any other."""
    settings = call.args[0]
    return replace(call, args=(settings, False)) if settings.is_async_in_child else call


@builtin(
    "map",
    **_TRAITS | {"delay": lambda _, reads_ahead: Delay.MAYBE_ANY if reads_ahead else Delay.NONE},
    pooled=_without_reading_ahead,
)
def _map(settings: CallSettings, reads_ahead: bool) -> Work[Any, Any]:
    def step(place: Place) -> Map[Any, Any]:
        return Map(settings.function, awaits=True, open=_opener(settings, place), recovers=True)

    def write(io: IO[Any, Any], record: Any, result: Any, hold: Hold) -> Awaitable[None]:
        return io.output(result, holds=hold)

    return _calling(settings, write) if reads_ahead else Placed(step)


@builtin("filter", **_TRAITS | {"outputs": 2, "selects": True})
def _filter(settings: CallSettings) -> Placed[Any, Any]:
    def choose(place: Place) -> Work[Any, Any]:
        async def route(io: IO[Any, Any], record: Any, passed: object, hold: Hold) -> None:
            stream = 0 if passed else 1
            try:
                if stream < place.streams and place.outputs[stream]:
                    await io.output(record, stream, hold)
            except EndOfFile:
                if not io.connected(1 - stream):
                    raise
            hold.release()

        if settings.executor:
            return _calling(settings, route)
        return Select(settings.function, awaits=True, open=_opener(settings, place), recovers=True)

    return Placed(choose)


@builtin("flat_map", **_TRAITS)
def _flat_map(settings: CallSettings, is_gathered: bool) -> Work[Any, Any]:
    @asynccontextmanager
    async def reading(place: Place, io: IO[Any, Any]) -> AsyncIterator[ItemReader]:
        async with Caller(io, settings, place.node).opened() as caller:
            if is_gathered:
                yield ItemReader(io, caller.first_attempt(), None, caller.recover)
                return
            timed = caller.timed if settings.timeout else None
            yield ItemReader(io, caller.function, timed, caller.recover)

    async def stream_ahead(io: IO[Any, Any]) -> None:
        async with Caller(io, settings).opened() as caller:
            await StreamingAhead(caller, write_each).run()

    if settings.executor:
        return _calling(settings, write_each) if is_gathered else stream_ahead
    return Placed(lambda place: ExpandInParts(partial(reading, place)))
