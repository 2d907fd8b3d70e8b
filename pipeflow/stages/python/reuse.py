"""The iterables that `source` is given. A flow can run many times, but an iterator only once."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sized
from contextlib import aclosing
from typing import Any, Final

_USED_UP: Final = (
    "an earlier run has used up this source, which is a {}. Give pf.source a list, "
    "or build the flow anew for each run"
)


def length_of(records: object, *_: object) -> int | None:
    try:
        return len(records) if isinstance(records, Sized) else None
    except (TypeError, OverflowError):  # as for a loader of a stream, or an endless range
        return None


def guarded_against_reuse(records: Iterator[Any] | AsyncGenerator[Any, Any]) -> Any:
    """The first run gets `records` itself. For a later one, to find none left is an error."""
    return _Async(records) if isinstance(records, AsyncGenerator) else _Plain(records)


class ReadOnce:
    """What `guarded_against_reuse` gives."""


class _Plain(ReadOnce):
    def __init__(self, records: Iterator[Any]) -> None:
        self._records, self._is_used = records, False

    def __iter__(self) -> Iterator[Any]:
        was_used, self._is_used = self._is_used, True
        return self._rest() if was_used else self._records

    def _rest(self) -> Iterator[Any]:
        is_empty = True
        for record in self._records:
            is_empty = False
            yield record
        if is_empty:
            raise RuntimeError(_USED_UP.format(type(self._records).__name__))


class _Async(ReadOnce):
    def __init__(self, records: AsyncGenerator[Any, Any]) -> None:
        self._records, self._is_used = records, False

    def __aiter__(self) -> AsyncIterator[Any]:
        was_used, self._is_used = self._is_used, True
        return self._rest() if was_used else self._records

    async def _rest(self) -> AsyncIterator[Any]:
        is_empty = True
        async with aclosing(self._records):
            async for record in self._records:
                is_empty = False
                yield record
        if is_empty:
            raise RuntimeError(_USED_UP.format("generator"))
