"""A server's life in its event loop, from its start until a signal has drained it."""

import gc
import os
import signal
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import anyio
from anyio.abc import TaskGroup

from .. import net
from ..log import Logger
from . import systemd
from .blocking import warn_when_blocked
from .stop_signals import StopSignals
from .worker import SupervisorLine

if TYPE_CHECKING:
    from ..observe.admin.reporter import Reporter

log = Logger("pipeflow.serve")

HANDOVER = 1.0


class Server(Protocol):
    """What a server's context manager yields. "Deployment" lists what else it may have."""

    async def stop(self, grace: float, /) -> object: ...


def announce(endpoints: Sequence[net.Endpoint], **fields: object) -> None:
    """Say that the work has begun: in the log, and to the service manager."""
    for each in endpoints:
        ways = {name: True for name in ("tls", "proxy", "redirect") if getattr(each, name)}
        where = {"address": str(each.address), "port": each.address.port}
        log.info("listening", **where, **ways, pid=os.getpid(), **fields)
    if not endpoints:
        log.info("started", pid=os.getpid(), **fields)
    systemd.ready()


def endpoints_of(server: object) -> Sequence[net.Endpoint]:
    address = getattr(server, "address", None)
    return getattr(server, "endpoints", [net.Endpoint(address)] if address else [])


class Lifecycle:
    def __init__(
        self, grace: float, supervisor: SupervisorLine | None, reporter: "Reporter | None"
    ) -> None:
        self._grace, self._supervisor, self._reporter = grace, supervisor, reporter
        self._signals = StopSignals(grace, announce=supervisor is None)
        self._running: anyio.CancelScope | None = None

    async def run(self, serving: AbstractAsyncContextManager[Server]) -> None:
        failure: BaseException | None = None
        with self._signals.catching():
            async with anyio.create_task_group() as group:
                group.start_soon(self._obey_signals, group.cancel_scope)
                try:
                    await self._serve(serving, group)
                except (Exception, SystemExit) as error:
                    failure = error  # Raised below, so that no exception group wraps it.
                group.cancel_scope.cancel()
        while isinstance(failure, BaseExceptionGroup) and len(failure.exceptions) == 1:
            failure = failure.exceptions[0]
        if failure is not None:
            raise failure

    async def _serve(self, serving: AbstractAsyncContextManager[Server], group: TaskGroup) -> None:
        supervisor, reporter = self._supervisor, self._reporter
        async with serving as server, reporter.reporting(server) if reporter else nullcontext():
            gc.freeze()  # What start-up built will stay, so no collection need look at it again.
            if gc.get_threshold()[0] == 700:  # Python's default before 3.13, and not the app's own
                gc.set_threshold(2000)  # or each burst of requests sets off a futile collection
            group.start_soon(warn_when_blocked)
            answering = anyio.CancelScope()
            if supervisor is None:
                announce(endpoints_of(server))
            else:
                supervisor.say("ready")
                group.start_soon(_answer, supervisor, server, answering)
            try:
                with anyio.CancelScope() as self._running:
                    await getattr(server, "wait", anyio.sleep_forever)()
            finally:
                answering.cancel()
            grace = self._grace
            if supervisor is not None:
                supervisor.say("leaving" if self._signals.first else "finished")
                if self._signals.first == signal.SIGHUP:
                    grace -= await self._hand_over(server, patient=supervisor.recycled)
            await server.stop(grace)

    async def _hand_over(self, server: Server, *, patient: bool) -> float:
        """Let clients leave by themselves. Returns how much of the grace period that took.

        A drain would close the connection of one that is just about to speak, as idle.
        """
        getattr(server, "end_keep_alive", lambda: None)()
        began, extra = anyio.current_time(), self._grace / 2 if patient else 0.0
        with anyio.move_on_after(HANDOVER + extra):
            await net.Listener.hand_over_inherited()
        return min(extra, anyio.current_time() - began)

    async def _obey_signals(self, everything: anyio.CancelScope) -> None:
        await self._signals.changed()
        if self._reporter is not None:
            self._reporter.stopping = True
        (self._running or everything).cancel()
        while not self._signals.hurried:
            await self._signals.changed()
        everything.cancel()


async def _answer(supervisor: SupervisorLine, server: Any, scope: anyio.CancelScope) -> None:
    def served() -> int:
        accepted = getattr(getattr(server, "listener", None), "accepted", 0)
        return getattr(server, "served", accepted)

    with scope:
        await supervisor.answer(served)
