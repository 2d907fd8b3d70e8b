"""A time limit on each of one task's calls."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from math import inf
from typing import Any, Protocol

import anyio

from .loop import Alarm, Loop, on_trio


class Timed(Protocol):
    def __call__(self, call: Awaitable[Any], spent: float = 0.0) -> Awaitable[Any]:
        """Await `call`, which has already used `spent` seconds of the limit."""


def timed_out(seconds: float) -> TimeoutError:
    return TimeoutError(f"the call took more than {seconds:g} s")


def time_limit(loop: Loop, seconds: float) -> Timed:
    """A function with which this task awaits a call for no longer than `seconds`."""
    return partial(_in_scope, seconds) if on_trio() else AsyncioLimit(loop, seconds).run


async def within(seconds: float, call: Awaitable[Any]) -> Any:
    """The same limit, for a task that makes only one call."""
    if on_trio():
        return await _in_scope(seconds, call)
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call
    except TimeoutError:
        if limit.expired():
            raise timed_out(seconds) from None
        raise


async def _in_scope(seconds: float, call: Awaitable[Any], spent: float = 0.0) -> Any:
    with anyio.move_on_after(max(seconds - spent, 0)):
        return await call
    raise timed_out(seconds)


class AsyncioLimit:
    """Cancels as `asyncio.timeout` does: once, so that the call may await its clean-up."""

    def __init__(self, loop: Loop, seconds: float) -> None:
        self._task: asyncio.Task[Any] = loop.current_task()
        self._loop = loop
        self._seconds = seconds
        self._alarm = Alarm(loop, self._look)
        self.deadline = inf
        self._expired = False
        self._task.add_done_callback(lambda _: self._alarm.cancel())

    async def run(self, call: Awaitable[Any], spent: float = 0.0) -> Any:
        self.deadline = self._loop.time() + self._seconds - spent
        self._alarm.ring_by(self.deadline)
        requests = self._task.cancelling()
        try:
            return await call
        except asyncio.CancelledError:
            if self._expired and self._task.cancelling() <= requests + 1:
                raise timed_out(self._seconds) from None
            raise
        finally:
            self.deadline = inf
            if self._expired:
                self._expired = False
                self._task.uncancel()

    def _look(self) -> None:
        if self._loop.time() >= self.deadline:
            self._expired = True
            self._task.cancel()
        else:
            self._alarm.ring_by(self.deadline)
