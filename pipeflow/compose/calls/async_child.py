"""The inside of a child process that makes many calls of an async function at once.

A message with a number is a call's record, or its outcome; an empty one cancels the call. With
`CONTROL` in place of a number the child says that it is ready, is told to close, and says that it
has. Each of those three carries an exception or None.
"""

import pickle
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import copy_context
from functools import partial
from multiprocessing.connection import Connection
from time import monotonic, process_time
from typing import Any, Final

import anyio

from ...backend.running import Backend
from ...backend.tasks import Tasks, open_tasks
from ...backend.timeouts import within
from ...graph.steps import is_pending
from .channel import Channel
from .executors import Outcome
from .pickling import pickled
from .resources import enter, exception_info

CONTROL: Final = 0
MAX_LINGER: Final = 0.01  # seconds for which a busy child keeps a result back
_SHORTEST_LINGER: Final = 0.001
_SAMPLE: Final = 32  # calls


def serve_async(backend: Backend, timeout: float | None, pipe: Connection, work: bytes) -> None:
    name, options = backend
    anyio.run(_serve, pipe, work, timeout, backend=name, backend_options=options)


async def _serve(pipe: Connection, work: bytes, timeout: float | None) -> None:
    calls = _Calls(timeout)
    failure: BaseException | None = None
    try:
        async with AsyncExitStack() as stack:
            function, resource = pickle.loads(work)
            if resource is not None:
                function = partial(function, await enter(stack, resource()))
            await calls.serve(function, pipe.fileno())
            await stack.__aexit__(*exception_info(calls.reason))
    except BaseException as error:
        failure = None if error is calls.reason else error
    await calls.say_last(pipe.fileno(), failure)


class _Calls:
    _function: Callable[[Any], Any]
    _tasks: Tasks

    def __init__(self, timeout: float | None) -> None:
        self.reason: BaseException | None = None  # for closing, to tell the resource
        self._timeout = timeout
        self._scopes: dict[int, anyio.CancelScope] = {}
        self._closing = anyio.Event()
        self._channel = Channel(self._receive, self._closing.set)
        self._is_open = False
        self._finished, self._cpu_per_call = 0, 0.0
        self._clocks = monotonic(), process_time()

    async def serve(self, function: Callable[[Any], Any], descriptor: int) -> None:
        self._function, self._context = function, copy_context()
        async with open_tasks() as self._tasks:
            self._is_open = True
            self._channel.send(CONTROL, pickled(None))
            self._channel.open(descriptor)
            try:
                await self._closing.wait()
            finally:
                self._closing.set()
                for scope in list(self._scopes.values()):
                    scope.cancel()
            await self._tasks.join()

    async def say_last(self, descriptor: int, failure: BaseException | None) -> None:
        self._closing.set()
        if not self._is_open:
            self._channel.open(descriptor)
        self._channel.send(CONTROL, pickled(failure))
        while self._channel.has_unsent:
            await anyio.sleep(0.001)
        self._channel.close()

    def _receive(self, number: int, message: bytearray) -> None:
        if self._closing.is_set():
            return
        if number == CONTROL:
            self.reason = pickle.loads(message)
            self._closing.set()
        elif message:
            self._scopes[number] = scope = anyio.CancelScope()
            self._tasks.start(self._call(number, message, scope), self._context.copy())
        elif number in self._scopes:
            self._scopes[number].cancel()

    async def _call(self, number: int, message: bytearray, scope: anyio.CancelScope) -> None:
        outcome: Outcome
        with scope:
            try:
                result = self._function(record := pickle.loads(message))
                if is_pending(result, record):
                    timeout = self._timeout
                    result = await (result if timeout is None else within(timeout, result))
                outcome = result, None
            except BaseException as error:
                outcome = None, error
        del self._scopes[number]
        if not (scope.cancel_called or self._closing.is_set()):
            try:
                reply = pickled(outcome)
            except Exception as error:
                reply = pickled((None, error))
            self._channel.send(number, reply, linger=self._linger())

    def _linger(self) -> float:
        """Waking the parent takes a core's time, so while we have work, results wait for others."""
        self._finished += 1
        if not self._finished % _SAMPLE:
            (wall, cpu), self._clocks = self._clocks, (monotonic(), process_time())
            spent = self._clocks[1] - cpu
            self._cpu_per_call = spent / _SAMPLE if spent > (self._clocks[0] - wall) / 4 else 0
        seconds = self._cpu_per_call * len(self._scopes) / 6
        return min(seconds, MAX_LINGER) if seconds > _SHORTEST_LINGER else 0
