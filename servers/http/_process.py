"""The server's own stages: `requests` before the pool, and `respond` at the end of each process.

With handlers between them, each request has a receipt. It leads an answer back to its request,
carries the request's context variables, and tells of a request that was dropped or has failed.
"""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from contextvars import Context, copy_context
from typing import Any

import pipeflow as pf
from pipeflow import net
from pipeflow.extend import Bell, Sink, builtin

from ._messages import Request, Response
from ._redirects import redirected
from ._replies import as_response, deliver
from ._shared import SharedState
from .apps.asgi import AppCall, log_failure, scope_of
from .apps.websocket import WebSocket
from .protocol.versions import Opener


class _Pending(pf.Receipt):
    """Its `tag` is the request, until that has been answered."""

    __slots__ = ()


def _refuse_unanswered(receipt: pf.Receipt) -> None:
    if (request := receipt.tag) is not None:
        receipt.tag = None
        request._connection.refuse(request, 404 if receipt.error is None else 500)


@builtin("requests", delay=pf.Delay.MAYBE_ANY, in_specs=False, secret=True)
async def requests(
    io: pf.IO[net.Connection, Request], shared: SharedState, take_up: Opener, has_handlers: bool
) -> None:
    """Read requests from every connection, and write them in the order that they are ready."""
    shared.context, waiting = copy_context(), shared.waiting
    io.addpipe("*:" | _connections(shared, take_up))
    while waiting or not io.stopping:
        if not waiting:
            await io.wait(shared.arrived)
            continue
        # It stays in the line until it has a process, so that the limit counts it.
        if shared.https_port and redirected(waiting[0], shared.https_port):
            pass
        elif has_handlers:
            receipt = _Pending(_refuse_unanswered, waiting[0], waiting[0]._context)
            await io.output(waiting[0], receipt=receipt)
        else:
            await io.output(waiting[0])
        waiting.popleft()


@builtin("connections", in_specs=False, secret=True)
def _connections(shared: SharedState, take_up: Opener) -> Sink[net.Connection]:
    return Sink(lambda transport: take_up(transport, shared))


def process(shared: SharedState, handlers: pf.Flow[Any, Any] | None) -> pf.Flow[Request, Any]:
    """One process: `handlers | respond`."""
    if handlers is None:
        return _respond(shared, False)
    flow = handlers | _respond(shared, True)
    return _one_at_a_time() | flow if handlers.delays else flow


@builtin("one-request", in_specs=False, secret=True)
async def _one_at_a_time(io: pf.IO[Request, Request]) -> None:
    """Keep the process busy until its request is finished, although a stage has consumed it.

    Otherwise the next request could queue behind this one. A stage that waits for a second
    request, as `batch` does, is reported as a stall.
    """
    window = pf.Window(io, 1)
    async for request in io:
        await io.output(request, receipt=await window.receipt())
        await window.drain()


@builtin("respond", in_specs=False, secret=True)
def _respond(shared: SharedState, has_handlers: bool) -> Sink[Any]:
    """Send each answer to its client. Give a request that has none to the app."""
    responder = _Responder(shared)
    if not (has_handlers or shared.limits_processes):
        return Sink(responder.call_app, instant=True)
    return Sink(
        responder.answer if has_handlers else responder.call_app,
        around=responder.running,
        settle=responder.pause if shared.limits_processes and shared.app is not None else None,
    )


class _Responder:
    _io: pf.IO[Any, Any]

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._app_is_working = False
        self._released = Bell()

    @asynccontextmanager
    async def running(self, io: pf.IO[Any, Any]) -> AsyncIterator[None]:
        self._io = io
        yield

    def answer(self, record: object) -> None:
        for receipt in self._io.receipts():
            if type(receipt) is _Pending and (request := receipt.tag) is not None:
                assert receipt.context is not None
                if record is request:
                    self.call_app(receipt.tag, receipt.context)
                else:
                    response = record if isinstance(record, Response) else as_response(record)
                    deliver(request, response, receipt.context)
                receipt.tag = None

    def call_app(self, request: Request, context: Context | None = None) -> None:
        shared = self._shared
        if shared.app is None:
            request._connection.refuse(request, 404)
            return
        if len(shared.tasks.running) >= shared.max_tasks:
            request._connection.turn_away(request)
            return
        if context is not None:
            request._context = context.copy()  # the pipeline may be running in the original
        call: AppCall | WebSocket
        try:
            if request._upgrade:
                call = WebSocket(request)
            else:
                self._app_is_working = shared.limits_processes
                call = AppCall(request, self._release if shared.limits_processes else None)
            job = call.run(shared.app, scope_of(request, shared.state))
            shared.tasks.start(job, request._context, request)
        except Exception as error:  # from the app's own task factory, for instance
            self._app_is_working = False
            log_failure(error, request)
            request._connection.refuse(request, 500)

    def pause(self) -> Awaitable[None] | None:
        return self._wait_for_app() if self._app_is_working else None

    async def _wait_for_app(self) -> None:
        while self._app_is_working:
            await self._io.wait(self._released)

    def _release(self, status: int) -> None:
        if (status >= 500 or status == 429) and not self._io.receipts():
            # For a pool that sizes itself: the app's own service may be refusing.
            self._io.fail(pf.Overloaded(f"the app answered {status}"))
        self._app_is_working = False
        self._released.ring()
