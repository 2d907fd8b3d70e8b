"""Those who hear how a server or a flow is doing: the log, supervisor, admin port and systemd."""

import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import anyio

from .. import net
from ..log import Logger
from . import systemd
from .blocking import warn_when_blocked
from .worker import SupervisorLine

if TYPE_CHECKING:
    from ..observe.admin.reporter import Reporter
    from ..observe.admin.roster import Roster

log = Logger("pipeflow.serve")


def announce(endpoints: Sequence[net.Endpoint], **fields: object) -> None:
    """Say that the work has begun: in the log, and to the service manager."""
    for each in endpoints:
        ways = {name: True for name in ("tls", "proxy", "redirect") if getattr(each, name)}
        where = {"address": str(each.address), "port": each.address.port}
        log.info("listening", **where, **ways, pid=os.getpid(), **fields)
    if not endpoints:
        log.info("started", pid=os.getpid(), **fields)
    systemd.ready()


def note_reload(roster: "Roster | None", succeeded: bool) -> None:
    if roster is not None:
        roster.note_reload(succeeded)
    systemd.ready("running" if succeeded else "the last reload failed: see the log")


def open_admin_port(address: net.Address | None) -> "AbstractContextManager[Roster | None]":
    if address is None:
        return nullcontext()
    from ..observe.admin.port import admin_port

    return admin_port(address)


@contextmanager
def overseen(
    supervisor: SupervisorLine | None,
    admin: net.Address | None,
    certificate: net.Certificate | None = None,
) -> Iterator["Oversight"]:
    """The admin port is the supervisor's if there is one, and otherwise is opened here."""
    if supervisor is not None:
        yield Oversight(supervisor, supervisor.admin_line, None, certificate)
        return
    with open_admin_port(admin) as roster, roster.line_to(0) if roster else nullcontext() as line:
        yield Oversight(None, line, roster, certificate)


class Oversight:
    def __init__(
        self,
        supervisor: SupervisorLine | None,
        admin_line: socket.socket | None,
        roster: "Roster | None",
        certificate: net.Certificate | None,
    ) -> None:
        self.supervisor = supervisor
        self.rereads: Sequence[Callable[[], object]] = ()
        self._roster, self._certificate = roster, certificate
        self._reporter: Reporter | None = None
        self._is_stopping = self._is_ready = False
        if admin_line is not None:
            from ..observe.admin import reporter

            self._reporter = reporter.Reporter(admin_line, certificate)

    @asynccontextmanager
    async def watching(self, server: object) -> AsyncIterator[None]:
        """Answer for `server` until the block ends. An error in it comes out in a group."""
        self._server, self._answering = server, anyio.CancelScope()
        reporting = self._reporter.reporting(server) if self._reporter else nullcontext()
        async with reporting, anyio.create_task_group() as self._group:
            self._group.start_soon(warn_when_blocked)
            yield
            self._group.cancel_scope.cancel()

    def ready(self) -> None:
        """The work has begun. Only the first call counts."""
        if self._is_ready:
            return
        self._is_ready = True
        if self.supervisor is None:
            address = getattr(self._server, "address", None)
            announce(getattr(self._server, "endpoints", [net.Endpoint(address)] if address else []))
        else:
            self.supervisor.say("ready")
            self._group.start_soon(self._answer, self.supervisor)

    def stopping(self) -> None:
        self._is_stopping = True
        systemd.stopping()
        if self._reporter is not None:
            self._reporter.stopping = True

    def ending(self) -> None:
        """No more work is taken: because of a stop, or else because there is none."""
        self._answering.cancel()
        if self.supervisor is not None:
            self.supervisor.say("leaving" if self._is_stopping else "finished")

    def reload(self) -> None:
        """What SIGHUP can do without a supervisor."""
        if self._is_stopping:
            return
        systemd.reloading()
        succeeded, certificate = True, self._certificate
        try:
            if certificate is not None:
                certificate.reload()
                log.info("certificate reloaded", file=certificate.path)
        except OSError as error:
            succeeded = False
            log.error("the old certificate stays", reason=str(error))
        for reread in self.rereads:
            try:
                reread()
            except (OSError, ValueError) as error:
                succeeded = False
                log.error("the old settings stay", reason=str(error))
        if self.rereads and succeeded:
            log.info("settings reloaded")
        level = log.info if certificate or self.rereads else log.warning
        level("SIGHUP loads no new code without a supervisor", cure="add --workers 1")
        note_reload(self._roster, succeeded)

    async def _answer(self, supervisor: SupervisorLine) -> None:
        def served() -> int:
            accepted = getattr(getattr(self._server, "listener", None), "accepted", 0)
            return getattr(self._server, "served", accepted)

        with self._answering:
            await supervisor.answer(served)
