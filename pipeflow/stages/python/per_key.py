"""Stages that keep records back for each key: `batch(key=)` and `debounce`."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import Any, Final, cast

from typing_extensions import TypeVar

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    Flow,
    Flush,
    Hold,
    builtin,
    check_count,
    check_seconds,
    named,
    sift,
)
from ...extend.flows import Selection
from .keys import Key, keyed

T = TypeVar("T", bound=Any, default=Any)

MAX_KEYS: Final = 10_000
SHORTEST_WAIT: Final = 0.001  # so that a wait of 0 still takes the records that are ready


@dataclass(slots=True)
class _Kept:
    due: float
    output: Any
    holds: list[Hold]


# Each stage has one length of wait, so what was put in first is due first.
Waiting = OrderedDict[Hashable, _Kept]


def debounce(
    seconds: float, key: Callable[[T], Hashable] | None = None, *, max_keys: int = MAX_KEYS
) -> Selection[T]:
    """Write a record once `seconds` have passed with no later one. A later one replaces it.

    With `key`, a plain function, only a record of the same key replaces it. A record that is
    replaced counts as filtered out. When more than `max_keys` records wait, the oldest is written
    early; at end of file they all are.
    """
    check_seconds("the time of debounce", seconds)
    check_count("max_keys", max_keys)
    stage = named(_debounce(seconds, key is not None, max_keys), f"debounce({seconds:g})")
    return cast(Selection[T], stage if key is None else keyed(key) | stage)


def batch_by_key(size: int, within: float | None, key: Key, max_keys: int) -> Flow[Any, list[Any]]:
    check_count("max_keys", max_keys)
    return keyed(key) | named(_batch(size, within, max_keys), f"batch({size})")


def batch_delay(within: float | None) -> Delay:
    """With a time limit, a batch needs no more input in order to go out."""
    return Delay.SOME if within is None else Delay.MAYBE_ANY


@builtin("debounce", delay=Delay.MAYBE_ANY, flushes=True, in_specs=False)
async def _debounce(io: IO[Any, Any], seconds: float, is_keyed: bool, max_keys: int) -> None:
    waiting: Waiting = OrderedDict()
    seconds = max(seconds, SHORTEST_WAIT)
    while True:
        record = await _next_record(io, waiting, max_keys)
        key, record = record if is_keyed else (None, record)
        if (replaced := waiting.pop(key, None)) is not None:
            replaced.holds[0].release()
        waiting[key] = _Kept(io.now() + seconds, record, [io.hold()])


@builtin(
    "batch",
    delay=lambda size, within, _: batch_delay(within),
    batches=True,
    flushes=True,
    in_specs=False,
)
async def _batch(io: IO[Any, Any], size: int, within: float | None, max_keys: int) -> None:
    waiting: Waiting = OrderedDict()
    seconds = inf if within is None else max(within, SHORTEST_WAIT)

    def join(pair: tuple[Hashable, Any]) -> bool:
        """Add a record that neither begins a batch nor fills one."""
        batch = waiting.get(pair[0])
        if batch is None or len(batch.output) + 1 == size:
            return False
        batch.output.append(pair[1])
        return True

    while True:
        key, record = await _next_record(io, waiting, max_keys)
        if (batch := waiting.get(key)) is None:
            batch = waiting[key] = _Kept(io.now() + seconds, [], [])
        batch.output.append(record)
        if hold := io.hold():
            batch.holds.append(hold)
        if len(batch.output) == size:
            await _write(io, waiting.pop(key))
        elif len(batch.output) > 1 and not hold:  # The next record is likely to be as simple.
            await sift(io, join, next(iter(waiting.values())).due)


async def _next_record(io: IO[Any, Any], waiting: Waiting, max_keys: int) -> Any:
    """Read a record, and meanwhile write what falls due. At end of file, write all and raise."""
    while True:
        timeout = None
        if waiting and (due := next(iter(waiting.values())).due) < inf:
            timeout = due - io.now()
        if len(waiting) > max_keys or (timeout is not None and timeout <= 0):
            await _write(io, waiting.popitem(last=False)[1])
            continue
        try:
            return await io.read(0, timeout)
        except (EndOfFile, Flush) as end:
            reason = end
        except TimeoutError:
            continue
        while waiting:
            await _write(io, waiting.popitem(last=False)[1])
        if isinstance(reason, EndOfFile):
            raise reason


async def _write(io: IO[Any, Any], kept: _Kept) -> None:
    io.put_down()
    await io.output(kept.output, holds=kept.holds)
