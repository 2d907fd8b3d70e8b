"""What the connections of one server share."""

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Protocol

from pipeflow import net
from pipeflow.extend import Bell, InFlight, Logger, RareWarnings

from ._messages import Request
from ._pace import Pace
from ._proxies import Proxies
from ._settings import MAX_WAITING, Settings
from ._site import App, Site

log = Logger("pipeflow.http")


# Told of each finished request, with its status, the bytes in its reply's body, and its seconds.
Observer = Callable[[Request, int, int, float], object]


class Stoppable(Protocol):
    def requests(self) -> list[Request]:
        """Those that have been read, and have not finished."""

    def stop(self) -> None:
        """Finish what the connection is doing, and close it."""


class SharedState(Site):
    """A connection puts each request that is ready in `waiting`, for the `requests` stage to write.

    `gathers` says whether a request is ready only once its whole body has arrived.
    """

    def __init__(self, settings: Settings, app: App | None) -> None:
        super().__init__(settings)
        self.app = app
        self.context = copy_context()  # each request starts from a copy
        self.state: dict[str, Any] = {}  # the lifespan's
        self.gathers: Callable[[Request], bool] = lambda request: False
        self.max_waiting = self.max_tasks = MAX_WAITING
        # An app call has a task of its own, so it keeps its process only if there is a limit.
        self.limits_processes = False
        self.proxies = Proxies(settings.forwarded_allow_ips if settings.proxy_headers else "")
        self.observers: list[Observer] = [_log_access] if settings.access_log else []
        self.waiting: deque[Request] = deque()
        self.arrived = Bell()
        self.connections: dict[net.Connection, Stoppable] = {}
        self.https_port: int | None = None  # if any endpoint redirects
        self.stopping = False
        self.keeps_alive = True
        self.has_successor = False
        self.pace = Pace()
        self.served = 0
        self._warnings = RareWarnings(log)

    def stop(self) -> None:
        self.stopping, self.keeps_alive = True, False
        for each in list(self.connections.values()):
            each.stop()

    def in_flight(self) -> list[InFlight]:
        """The requests that await their replies, and those whose jobs have outlasted them."""
        jobs: dict[object, Any] = {about: job for job, about in self.tasks.jobs()}
        for each in list(self.connections.values()):
            for request in each.requests():
                jobs.setdefault(request, None)
        return [_describe(about, job) for about, job in jobs.items() if isinstance(about, Request)]

    def note_overload(self) -> None:
        self._warnings.warn(
            "overloaded: new requests get 503",
            waiting=len(self.waiting),
            running=len(self.tasks.running),
            cure="raise processes, max_waiting or max_connections",
        )


def _describe(request: Request, job: Any) -> InFlight:
    # A query may hold a credential.
    title = f"{request.method} {request.raw_path.decode()}"
    if request._upgrade:
        title = f"WebSocket {request.raw_path.decode()}"
    elif request is not request._connection.request:
        title += " (its reply has ended, or its client has left)"
    return InFlight(title, request._began, job)


def _log_access(request: Request, status: int, size: int, seconds: float) -> None:
    target = request.raw_path + b"?" + request.query if request.query else request.raw_path
    log.info(
        "request",
        client=str(net.Address(*request.client)) if request.client else None,
        method=request.method,
        target=target.decode(),
        version=request.version,
        status=status,
        size=size,
        duration=round(seconds, 6),
        user_agent=request.header("user-agent") or None,
    )
