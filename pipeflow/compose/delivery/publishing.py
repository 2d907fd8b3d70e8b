"""A broker's sink at work: what arrives while one batch is on its way goes together in the next."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Final, Generic, TypeVar

import anyio

from ...core.io import IO
from ...core.shares import Hold
from ...core.waiting import Bell
from ...graph.steps import Sink
from ..helper import Helper
from ..write_behind import Write, WriteBehind

T = TypeVar("T")

MAX_BACKLOG: Final = 1000
MAX_BACKLOG_BYTES: Final = 8 << 20
SALVAGE_SECONDS: Final = 2.0

# It returns once the broker has answered for them all, with the error of any that were refused.
Send = Callable[[list[T]], Awaitable[Mapping[int, Exception] | None]]


def publish(
    name: str,
    prepare: Callable[[Any], tuple[T, int]],
    connected: Callable[[], AbstractAsyncContextManager[Send[T]]],
) -> Sink[Any]:
    """The work of a sink whose records are finished when a broker has confirmed them.

    `prepare(record)` gives a message and its size. `connected()` gives an async function that sends
    a list of messages, and returns None, or by position the errors of those that were refused.
    """
    publisher = _Publisher(name, prepare, connected)
    return Sink(publisher.add, settle=lambda: publisher.writer.settle(), around=publisher.around)


class _Publisher(Generic[T]):
    _io: IO[Any, Any]
    writer: WriteBehind[T]

    def __init__(
        self,
        name: str,
        prepare: Callable[[Any], tuple[T, int]],
        connected: Callable[[], AbstractAsyncContextManager[Send[T]]],
    ) -> None:
        self._name = name
        self._prepare = prepare
        self._connected = connected
        self._began = Bell()
        self._has_begun = self._has_receipts = False

    # The stage

    def add(self, record: Any) -> None:
        message, size = self._prepare(record)
        if hold := self._io.hold():
            self._has_receipts = True
        self.writer.add(message, size, hold)

    @asynccontextmanager
    async def around(self, io: IO[Any, Any]) -> AsyncIterator[None]:
        self._io = io
        self.writer = WriteBehind(
            io,
            f"{self._name} client",
            self._opened,
            max_items=MAX_BACKLOG,
            max_size=MAX_BACKLOG_BYTES,
            stays=True,
        )
        try:
            while not self._has_begun:
                await io.wait(self._began)
            yield
            await self.writer.finish()
        finally:
            self.writer.close()

    # The writer

    @asynccontextmanager
    async def _opened(self, helper: Helper) -> AsyncIterator[Write[T]]:
        shield = anyio.CancelScope(shield=True)

        async def lower_shield_when_cancelled() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                # What came before a failure is still written, unless its source will resend it.
                shield.deadline = self._io.now() + (0 if self._has_receipts else SALVAGE_SECONDS)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lower_shield_when_cancelled)
            with shield:
                self._has_begun = True
                self._began.ring()
                async with self._connected() as send:
                    yield partial(_write, send)
            tasks.cancel_scope.cancel()


async def _write(send: Send[T], messages: list[T], holds: list[Hold]) -> None:
    if not (refused := await send(messages)):
        return
    if len(holds) == len(messages):  # so the source can tell which were at fault
        for position, hold in enumerate(holds):
            if position in refused:
                hold.fail(refused[position])
            else:
                hold.release(delivered=True)
    raise refused[min(refused)]
