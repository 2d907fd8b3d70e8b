"""Between flows and anyio's object streams."""

from collections.abc import AsyncIterator
from typing import Any, Never, TypeVar

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream

from ...extend import IO, EndOfFile, Flow, Source, Unfinished, builtin
from ...extend.flows import Records

T = TypeVar("T")


@builtin(inputs=0, in_specs=False)
def from_stream(stream: ObjectReceiveStream[T]) -> Source[T]:
    """Write what `stream` receives. It is closed afterwards, so that its senders find out."""

    async def received(io: IO[Any, T]) -> AsyncIterator[T]:
        async with stream:
            async for item in stream:
                yield item

    return Source(received, asynchronous=True)


def to_stream(stream: ObjectSendStream[T]) -> Flow[T, Never]:
    """Send each record to `stream`, and close it afterwards. If its receiver closes, this ends."""
    return _to_stream(stream)


@builtin("to_stream", outputs=0, stepped=False, effects=True, in_specs=False)
async def _to_stream(io: IO[Any, Never], stream: ObjectSendStream[Any]) -> None:
    async with stream:
        async for record in io:
            try:
                await stream.send(record)
            except anyio.BrokenResourceError:
                return
            io.delivered()


def as_stream(records: Records[T]) -> ObjectReceiveStream[T]:
    """An opened flow as a stream, for one task at a time. Closing the stream cancels the flow."""
    return _Receiver(records)


class _Receiver(ObjectReceiveStream[T]):
    def __init__(self, records: Records[T]) -> None:
        self._records = records
        self._guard = anyio.ResourceGuard("receiving from")
        self._closed = False

    async def receive(self) -> T:
        with self._guard:
            try:
                if not self._closed:
                    return await self._records.read()
            except EndOfFile:
                if not self._closed:
                    raise anyio.EndOfStream from None
            except Unfinished:
                if not self._closed:
                    raise
        raise anyio.ClosedResourceError

    async def aclose(self) -> None:
        self._closed = True
        self._records.run.cancel()
