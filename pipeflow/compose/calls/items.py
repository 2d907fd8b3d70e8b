"""The items of an iterable or an async one, as `flat_map` and a threaded source write them."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Set
from contextvars import Context
from itertools import islice
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Final

from ...backend.contexts import awaited_in, iterated_in
from ...backend.threads import from_any_thread
from ...core.io import IO
from ...graph.steps import NOTHING, is_pending

MAX_GATHERED: Final = 10_000_000  # items of one call
MAX_AHEAD: Final = 256  # items that a thread may make before they are wanted


class ItemReader:
    """Reads the items of `function(record)` for a running `ExpandInParts`, as they are wanted.

    `timed` awaits within a timeout, of which some seconds have gone. `recover` is given a record
    and its error, and returns other items or `NOTHING`.
    """

    def __init__(
        self,
        io: IO[Any, Any],
        function: Callable[[Any], Any],
        timed: Callable[[Awaitable[Any], float], Awaitable[Any]] | None = None,
        recover: Callable[[Any, Exception], Awaitable[Any]] | None = None,
    ) -> None:
        self.has_more = False
        self._io, self._function, self._timed, self._recover = io, function, timed, recover
        self._record: Any = None
        self._context: Context | None = None
        self._pending: Any = None  # what the function gave, if that must be waited for
        self._iterator: Any = None  # of its items, if they are async
        self._failure: Exception | None = None
        self._spent = 0.0

    def begin(self, record: Any, context: Context | None) -> Iterable[Any]:
        try:
            items = (
                self._function(record) if context is None else context.run(self._function, record)
            )
        except Exception as error:
            return self._fail(record, error)
        kind = type(items)
        if kind is list or kind is tuple:
            return items  # type: ignore[no-any-return]
        if (kind is CoroutineType and items is not record) or (
            kind is not GeneratorType and (hasattr(items, "__aiter__") or is_pending(items, record))
        ):
            self._record, self._context, self._pending = record, context, items
            self.has_more, self._spent = True, 0.0
            return ()
        return self._plain(items, record, context)

    async def more(self) -> Iterable[Any]:
        record, context = self._record, self._context
        is_limited = context is not None or self._timed is not None
        items: Any = ()
        if self._failure is None:
            try:
                if self._iterator is None:
                    if self._io._stage.task is None:
                        await self._io.take_task()
                    items, self._pending = self._pending, None
                    if type(items) is CoroutineType or not hasattr(items, "__aiter__"):
                        items = await (self._within_limits(items) if is_limited else items)
                    if type(items) is not list and hasattr(items, "__aiter__"):
                        self._iterator, items = aiter(items), ()
                if self._iterator is not None:
                    try:
                        item = self._iterator.__anext__()
                        return (await (self._within_limits(item) if is_limited else item),)
                    except StopAsyncIteration:
                        pass
            except Exception as error:
                await self.close(None)
                items = self._fail(record, error)
        failure, self._failure, self.has_more = self._failure, None, False
        self._record = self._context = self._iterator = None
        if failure is None:
            return items if type(items) is list else self._plain(items, record, context)
        assert self._recover is not None
        items = await self._recover(record, failure)
        return () if items is NOTHING else items

    async def close(self, part: object) -> None:
        if type(part) is GeneratorType:
            part.close()
        elif type(self._iterator) is AsyncGeneratorType:
            closing = self._iterator.aclose()
            await (closing if self._context is None else awaited_in(self._context, closing))
        elif type(self._pending) is CoroutineType:
            self._pending.close()

    def _plain(self, items: Iterable[Any], record: Any, context: Context | None) -> Iterable[Any]:
        if context is not None:
            items = iterated_in(context, items)
        return items if self._recover is None else self._until_error(items, record)

    def _until_error(self, items: Iterable[Any], record: Any) -> Iterator[Any]:
        try:
            yield from items
        except Exception as error:
            self._fail(record, error)

    def _fail(self, record: Any, error: Exception) -> tuple[()]:
        if self._recover is None:
            raise error
        self._record, self._failure, self.has_more = record, error, True
        return ()

    def _within_limits(self, pending: Awaitable[Any]) -> Awaitable[Any]:
        if self._timed is not None:
            pending = self._on_the_clock(pending)
        return pending if self._context is None else awaited_in(self._context, pending)

    async def _on_the_clock(self, pending: Awaitable[Any]) -> Any:
        """The time that the next stage takes over an item does not count."""
        assert self._timed is not None
        began = self._io.now()
        item = await self._timed(pending, self._spent)
        self._spent += self._io.now() - began
        return item


# A generator does its work as it is read, which must be within the attempt and its executor.


def gathered(finish: Callable[[Any], Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """`finish` of what `function` gives, once that has been awaited or, if async, iterated."""
    items = function(*arguments)
    if type(items) is list or type(items) is GeneratorType:
        return finish(items)
    if hasattr(items, "__aiter__") or is_pending(items, arguments[-1]):
        return _gathered_later(finish, items)
    return finish(items)


async def _gathered_later(finish: Callable[[Any], Any], items: Any) -> Any:
    if not hasattr(items, "__aiter__"):
        items = await items
    if not hasattr(items, "__aiter__"):
        return finish(items)
    found = []
    async for item in items:
        found.append(item)
        if len(found) > MAX_GATHERED:
            break
    return finish(found)


def listed(items: Iterable[Any]) -> list[Any]:
    if len(found := list(islice(items, MAX_GATHERED + 1))) > MAX_GATHERED:
        raise ValueError(f"one call gave more than {MAX_GATHERED:,} items, too many to gather")
    return found


def listed_if_ordered(items: Any) -> Any:
    """A set or a dictionary would give one record another's result, or a key for one."""
    is_ordered = isinstance(items, Iterable) and not isinstance(items, Set | Mapping)
    return listed(items) if is_ordered else items


class ItemQueue:
    """Carries items from a thread to the event loop, where `on_item` is called when some wait."""

    def __init__(self, on_item: Callable[[], object]) -> None:
        self.items: deque[Any] = deque()
        self._on_item = on_item
        self._call_soon = from_any_thread()
        self._room = threading.Event()
        self._announced = self._closed = False

    def fill(self, source: Iterable[Any]) -> None:
        """In the thread. A generator is closed here too."""
        items = self.items
        try:
            for item in source:
                items.append(item)
                if not self._announced:
                    self._announced = True
                    self._call_soon(self._announce)
                while len(items) >= MAX_AHEAD and not self._closed:
                    self._room.wait()
                    self._room.clear()
                if self._closed:
                    return
        finally:
            if type(source) is GeneratorType:
                source.close()

    def _announce(self) -> None:
        self._announced = False
        self._on_item()

    def take(self) -> list[Any]:
        items = self.items
        taken = [items.popleft() for _ in range(len(items))]
        self._room.set()
        return taken

    def close(self) -> None:
        """No more items are wanted."""
        self._closed = True
        self._room.set()
