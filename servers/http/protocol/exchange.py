"""What HTTP/1.1 and HTTP/2 do alike, from offering a request to the pipeline until it has ended."""

from abc import abstractmethod
from collections.abc import Callable
from time import monotonic

from pipeflow import net
from pipeflow.extend import Event, Logger

from .._head import Head, head_from_text
from .._messages import Request, Upload, refusal
from .._proxies import Client
from .._shared import SharedState
from .checks import BadRequest

log = Logger("pipeflow.http")

_CLIENT_LEFT = 499  # in logs and metrics, as nginx has it


def ends_of(transport: net.Connection) -> tuple[Client | None, tuple[str, int | None], str]:
    """The client, the server and the scheme, as ASGI has them."""
    peer, local = transport.peer, transport.local
    scheme = "http" if transport.tls is None else "https"
    if local.path is not None:
        return None, (local.path, None), scheme
    return (peer.host, peer.port), (local.host, local.port), scheme


class Progress:
    """A reply that has begun. `size` counts the bytes of its body so far, and `left` those due.

    `length` is the body's length, if that is known though the head does not say.
    """

    __slots__ = ("left", "silent", "size", "status")

    def __init__(self, request: Request, head: Head, length: int | None) -> None:
        self.status = head.status
        self.silent = head.bodiless or request.method == "HEAD"
        self.left = length if head.length is None else head.length
        self.size = 0

    def count(self, size: int) -> bool:
        """Whether a piece of this size is to be sent. Raises ValueError if it is too much."""
        if self.silent or not size:
            return False
        if self.left is not None:
            if size > self.left:
                raise ValueError("the response body is longer than its Content-Length")
            self.left -= size
        self.size += size
        return True

    def check_complete(self) -> None:
        if self.left and not self.silent:
            raise ValueError(f"the response body is {self.left} bytes short of its Content-Length")


class Exchange:  # mypy checks the abstract methods; an ABC is slower to make
    """The base of a `Carrier`: an HTTP/1.1 connection, or a stream of an HTTP/2 connection."""

    __slots__ = ("_changed", "_offered", "_on_end", "request", "server", "shared", "transport")

    request: Request | None
    server: tuple[str, int | None]
    shared: SharedState
    transport: net.Connection
    _changed: Event | None
    _offered: bool
    _on_end: list[Callable[[], object]] | None

    @property
    @abstractmethod
    def _reply(self) -> Progress | None:
        """The reply that has begun and not ended."""

    @abstractmethod
    def _is_congested(self) -> bool: ...

    @abstractmethod
    def _break_off(self) -> None:
        """End the reply that has begun, so that it looks cut short."""

    @abstractmethod
    def ask_for_body(self, upload: Upload) -> None: ...

    @abstractmethod
    def respond(self, request: Request, head: Head, body: bytes) -> None: ...

    # Reading

    def _offer(self, request: Request) -> None:
        self._offered = True
        shared = self.shared
        if not shared.waiting:
            shared.arrived.ring()
        elif len(shared.waiting) >= shared.max_waiting:
            self.turn_away(request)
            return
        shared.waiting.append(request)

    def _gather(self, request: Request, upload: Upload) -> bool:
        """Go on with a body that its handler needs whole. Returns whether it is whole."""
        if upload.size > self.shared.budget.read_ahead:
            try:
                upload.spill()
            except OSError as error:
                log.error("cannot store a request body", reason=str(error), cure="see TMPDIR")
                self._reject(request, BadRequest(507, "there is no room for the body"))
                return False
        if not upload.complete:
            self.ask_for_body(upload)
        return upload.complete

    # Waiting, for handlers

    def awaits_reply(self, request: Request) -> bool:
        return request is self.request and not self.transport.closed

    async def changed(self) -> None:
        if self._changed is None:
            self._changed = self.shared.tasks.event()
        await self._changed.wait()

    async def drain(self, request: Request) -> None:
        while request is self.request and self._is_congested():
            await self.changed()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def call_on_end(self, request: Request, callback: Callable[[], object]) -> None:
        if request is self.request:
            self._on_end = [*(self._on_end or ()), callback]
        else:
            callback()

    # Ending

    def refuse(self, request: Request, status: int, cause: str = "", **headers: str) -> None:
        if request is not self.request:
            return
        if self._reply is not None:
            self._break_off()
            return
        fields = {name.replace("_", "-"): value for name, value in headers.items()}
        response = refusal(status, cause, fields)
        assert isinstance(response.body, bytes)
        self.respond(request, head_from_text(status, response.headers), response.body)

    def turn_away(self, request: Request) -> None:
        self.shared.note_overload()
        request._keep_alive = False
        self.refuse(request, 503, "the server is overloaded", retry_after="1")

    def _reject(self, request: Request, bad: BadRequest) -> None:
        request._keep_alive = False
        self.refuse(request, bad.status, str(bad))

    def _cut_short(self) -> None:
        if self.request is not None:
            if (reply := self._reply) is None:
                self._forget_request(_CLIENT_LEFT, 0)
            else:
                self._forget_request(reply.status, reply.size)

    def _forget_request(self, status: int, size: int) -> None:
        request, shared = self.request, self.shared
        self.request = None
        shared.served += 1
        if shared.observers:
            assert request is not None
            seconds = monotonic() - request._began
            for observer in shared.observers:
                try:
                    # So that a log's event has what the request's handlers have bound to it.
                    request._context.copy().run(observer, request, status, size, seconds)
                except Exception:
                    log.exception("an observer of requests raised")
        if self._changed is not None:
            self._notify()
        if self._on_end is not None:
            callbacks, self._on_end = self._on_end, None
            for callback in callbacks:
                callback()
