"""A thread for a client that blocks, and waiting for it without blocking the event loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

import anyio

from ...backend.threads import from_any_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def result_of(future: Future[T]) -> T:
    """Wait for what another thread will give. Cancelled, this leaves the future as it is."""
    if not future.done():
        done, call_soon = anyio.Event(), from_any_thread()
        future.add_done_callback(lambda _: call_soon(done.set))
        await done.wait()
    return future.result()


class ClientThread:
    """Makes calls one at a time, in order. A call that never returns does not delay an exit.

    Between calls it runs `between`, if that is given, which returns the seconds until it is next
    due. An exception from that must be handled there.
    """

    def __init__(self, name: str, between: Callable[[], float] | None = None) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        serve = partial(copy_context().run, self._serve, between)
        threading.Thread(target=serve, name=f"pipeflow {name}", daemon=True).start()

    def submit(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((partial(function, *arguments), future))
        return future

    async def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """The call is made even if this wait is cancelled."""
        return await result_of(self.submit(function, *arguments))

    def close(self) -> None:
        """End the thread, after the calls that it has been given."""
        self._calls.put(None)

    def _serve(self, between: Callable[[], float] | None) -> None:
        while True:
            pause = between() if between is not None and self._calls.empty() else None
            try:
                call = self._calls.get(timeout=pause)
            except Empty:
                continue
            if call is None:
                return
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
