"""Calling an ASGI 3 app for one HTTP request."""

import sys
from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote

from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint

from pipeflow.extend import Error, Logger, is_interruption

from .._files import whole_file
from .._head import Head, checked_trailers, head_from_pairs
from .._messages import Request
from .._replies import send_file
from .._settings import SENDS_PER_TURN
from .._site import App, Message
from ..protocol.checks import tokens
from .tls import tls_extension

log = Logger("pipeflow.http")

_PATIENCE = 1.0
_SPARED = 0.1  # seconds for a cancellation to meet the app in a wait of its own
_START, _BODY, _TRAILERS = "http.response.start", "http.response.body", "http.response.trailers"
_PATHSEND = "http.response.pathsend"
_NOTHING = ""
_SMALL_FILE = 64 * 1024  # goes out with its head, in one write
# Starlette uses pathsend whenever it is offered, and these cannot compress what they never see.
_COMPRESSORS = ("starlette.middleware.gzip", "starlette_compress", "starlette_cramjam")


class Disconnected(OSError, Error):
    """The app went on sending to a client that has left."""


def may_compress() -> bool:
    """Whether middleware that compresses is loaded. It could be at any depth within an app."""
    return any(name in sys.modules for name in _COMPRESSORS)


def scope_of(request: Request, state: dict[str, Any]) -> Message:
    connection = request._connection
    site = connection.shared
    scope: Message = {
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
        "extensions": {_PATHSEND: {}, _TRAILERS: {}} if site.offers_pathsend else {_TRAILERS: {}},
    }
    if (session := connection.transport.tls) is not None:
        scope["extensions"]["tls"] = tls_extension(session)
    if root_path := site.settings.root_path:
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
        "_begun", "_body_read", "_expected", "_gone_since", "_head", "_is_sending",
        "_on_release", "_request", "_sends_left", "_trailers", "complete",
    )  # fmt: skip
    _head: Head
    _sends_left: int  # before the event loop must have a turn
    _trailers: list[tuple[bytes, bytes]] | None  # None unless the app has said that some follow

    def __init__(self, request: Request, on_release: Callable[[int], object] | None) -> None:
        self._request = request
        self._expected = _START
        self._begun = self.complete = self._body_read = self._is_sending = False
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
                self.complete, self._expected = True, _NOTHING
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
            if not self._body_read:
                piece, more = (b"", False) if upload is None else upload.take()
                if piece or not more:
                    self._body_read = not more
                    return {"type": "http.request", "body": piece, "more_body": more}
                if request is connection.request and upload is not None:
                    connection.ask_for_body(upload)
                    self._release()
            if request is not connection.request:
                break
            await connection.changed()
        while self._is_sending:  # told of the end, a framework would cancel its own last `send`
            await checkpoint()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        kind, request = message["type"], self._request
        connection = request._connection
        if kind != self._expected or not kind:
            if kind != _PATHSEND or self._expected != _BODY:
                raise self._out_of_turn(kind)
            await self._send_path(message["path"])
        elif kind == _BODY:
            body = message.get("body", b"")
            if (more := message.get("more_body")) or self._trailers is not None:
                if not self._begun:
                    self._begin(body)
                    body = b""
                has_room = connection.write(request, body)
                if not more:
                    self._expected = _TRAILERS
                self._sends_left = left = self._sends_left - 1
                if not (has_room and left):
                    await self._keep_pace()
            else:
                self._end(body)
        elif kind == _START:
            # If it can, it goes out with the body: one write, and a 500 is still possible.
            self._head = head_from_pairs(message["status"], message.get("headers", ()))
            self._expected, self._trailers = _BODY, [] if message.get("trailers") else None
            connection.shared.once_apps_pause(self, self._begin)
            return
        else:
            assert self._trailers is not None
            self._trailers += checked_trailers(message.get("headers", ()))
            if not message.get("more_trailers"):
                self._end(b"")
        if connection.holds_output:
            # The app may block as soon as this returns, so it is here that other replies join in.
            self._is_sending = True
            try:
                await connection.shared.tasks.pause()
            finally:
                self._is_sending = False
                connection.flush()

    def _out_of_turn(self, kind: str) -> RuntimeError:
        if self.complete:
            return RuntimeError(f"the ASGI message {kind!r} came after the response had ended")
        if not self._expected:
            return RuntimeError(f"the ASGI message {kind!r} came after {_PATHSEND!r}")
        return RuntimeError(f"expected the ASGI message {self._expected!r}, not {kind!r}")

    def _begin(self, first: bytes = b"", size: int | None = None) -> None:
        if not (self.complete or self._begun):
            request, head = self._request, self._head
            request._connection.begin(request, head, size, first, self._sends_trailers())
            if not first:
                request._connection.flush()
            self._begun, self._sends_left, self._gone_since = True, SENDS_PER_TURN, 0.0
            self._release(head.status)

    def _sends_trailers(self) -> bool:
        # ASGI has them sent only to a client that has said that it takes them.
        if self._trailers is None:
            return False
        return b"trailers" in tokens(self._request.header("te").encode("latin-1"))

    def _end(self, body: bytes) -> None:
        request = self._request
        if not self._begun:
            connection = request._connection
            connection.respond(request, self._head, body)
            connection.shared.awaiting_pause.pop(self, None)  # so that memory is used again at once
        elif self._trailers and self._sends_trailers():
            request._connection.end(request, body, self._trailers)
        else:
            request._connection.end(request, body)
        self.complete, self._expected = True, _NOTHING
        if self._on_release is not None:
            self._release(self._head.status)

    async def _send_path(self, path: str) -> None:
        request, file = self._request, whole_file(path)
        is_wanted = not (self._head.bodiless or request.method == "HEAD")
        if is_wanted and self._head.length not in (None, file.size):
            raise ValueError(f"{path} has {file.size} bytes, which is not the Content-Length")
        self._expected = _NOTHING
        if file.size <= _SMALL_FILE and is_wanted and self._trailers is None:
            data = file.read_now(0, file.size)
            if data is not None:
                self._end(data)
                return
        self._begin(size=file.size)
        try:
            if is_wanted:
                await send_file(request, file)
        except OSError:
            if request._connection.is_abandoned:
                raise Disconnected("the client has disconnected") from None
            raise
        if self._trailers is None:
            self._end(b"")
        else:
            self._expected = _TRAILERS

    async def _keep_pace(self) -> None:
        request = self._request
        connection, self._sends_left = request._connection, SENDS_PER_TURN
        if request is connection.request:
            self._is_sending = True
            try:
                await connection.drain(request)
                await checkpoint()
            finally:
                self._is_sending = False
            return
        # `receive` tells that the client has left. An app that streams on regardless is stopped.
        self._gone_since = self._gone_since or monotonic()
        if (seconds := monotonic() - self._gone_since) > _PATIENCE:
            raise Disconnected("the client has disconnected")
        # Cancelled here, Starlette would leave its generator open until garbage is next collected.
        await (cancel_shielded_checkpoint() if seconds < _SPARED else checkpoint())
