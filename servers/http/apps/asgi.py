"""Calling an ASGI 3 app for one HTTP request."""

from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from anyio.lowlevel import checkpoint

from pipeflow.extend import Logger, is_interruption

from .._head import Head, head_from_pairs
from .._messages import Request
from .._settings import SENDS_PER_TURN
from .._site import App, Message

log = Logger("pipeflow.http")

_PATIENCE = 1.0


class Disconnected(OSError):
    """The app went on sending to a client that has left."""


def scope_of(request: Request, state: dict[str, Any]) -> Message:
    connection = request._connection
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.version,
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "raw_path": request.raw_path,
        "query_string": request.query,
        "root_path": "",
        "headers": request.headers,
        "client": request.client,
        "server": connection.server,
        "state": state.copy() if request._state is None else state | request._state,
    }
    if root_path := connection.shared.settings.root_path:
        scope["root_path"] = root_path
        scope["path"] = root_path + request.path
        scope["raw_path"] = quote(root_path).encode() + request.raw_path
    return scope


def log_failure(error: BaseException, request: Request) -> None:
    """Log what an app raised, unless all that it reports is its client leaving."""
    if request._connection.awaits_reply(request) or not _is_about_leaving(error):
        log.error("the app raised", method=request.method, path=request.path, exc_info=error)


def _is_about_leaving(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_about_leaving, error.exceptions))
    # Starlette turns a disconnection into these, and lets them escape.
    translated = type(error).__name__ in ("ClientDisconnect", "WebSocketDisconnect")
    return translated or isinstance(error, Disconnected)


class AppCall:
    """The `receive` and `send` of one request.

    It holds a process until its reply begins, or it has to wait for the client's body.
    """

    __slots__ = (
        "_begun", "_body_read", "_gone_since", "_head", "_on_release",
        "_request", "_sends", "complete",
    )  # fmt: skip
    _sends: int

    def __init__(self, request: Request, on_release: Callable[[int], object] | None) -> None:
        self._request = request
        self._head: Head | None = None
        self._begun = self.complete = self._body_read = False
        self._on_release = on_release

    async def run(self, app: App, scope: Message) -> None:
        request = self._request
        try:
            await app(scope, self.receive, self.send)
            if not self.complete and request._connection.awaits_reply(request):
                log.error("the app returned without completing its response", path=request.path)
        except BaseException as error:
            if is_interruption(error):
                raise
            log_failure(error, request)
        finally:
            if not self.complete:
                self.complete = True
                request._connection.refuse(request, 500)
                self._release(500)

    def _release(self, status: int = 0) -> None:
        if (on_release := self._on_release) is not None:
            self._on_release = None
            on_release(status)

    async def receive(self) -> Message:
        request = self._request
        connection, upload = request._connection, request._upload
        while not self.complete:
            present = request is connection.request
            if not self._body_read:
                piece, more = (b"", False) if upload is None else upload.take()
                if piece or not more:
                    self._body_read = not more
                    return {"type": "http.request", "body": piece, "more_body": more}
                if present and upload is not None:
                    connection.ask_for_body(upload)
                    self._release()
            if not present:
                break
            await connection.changed()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        kind, head = message["type"], self._head
        request = self._request
        connection = request._connection
        if head is None and not self.complete:
            if kind != "http.response.start":
                raise RuntimeError(f"expected the ASGI message 'http.response.start', not {kind!r}")
            # If it can, it goes out with the body: one write, and a 500 is still possible.
            self._head = head_from_pairs(message["status"], message.get("headers", ()))
            connection.shared.once_apps_pause(self._begin)
            return
        if self.complete or head is None:
            raise RuntimeError(f"the ASGI message {kind!r} came after the response had ended")
        if kind != "http.response.body":
            raise RuntimeError(f"expected the ASGI message 'http.response.body', not {kind!r}")
        body = message.get("body", b"")
        if not message.get("more_body"):
            if self._begun:
                connection.end(request, body)
            else:
                connection.respond(request, head, body)
            self.complete = True
            if self._on_release is not None:
                self._release(head.status)
            return
        if self._begun:
            connection.write(request, body)
        else:
            self._begin(body)
        self._sends = sends = self._sends + 1
        transport = connection.transport
        if (
            transport.congested
            or transport.closed
            or request is not connection.request
            or sends % SENDS_PER_TURN == 0
        ):
            await self._keep_pace()

    def _begin(self, first: bytes = b"") -> None:
        if not (self.complete or self._begun) and self._head is not None:
            self._request._connection.begin(self._request, self._head, None, first)
            self._begun, self._sends, self._gone_since = True, 0, 0.0
            self._release(self._head.status)

    async def _keep_pace(self) -> None:
        request = self._request
        connection = request._connection
        await connection.drain(request)
        if request is not connection.request:
            # `receive` tells of this. An app that streams on without asking is stopped.
            self._gone_since = self._gone_since or monotonic()
            if monotonic() - self._gone_since > _PATIENCE:
                raise Disconnected("the client has disconnected")
        await checkpoint()
